//! Results as a picture: for each transport, latency and bandwidth against size, on logarithmic axes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indexmap::{IndexMap, IndexSet};
use plotters::coord::Shift;
use plotters::coord::ranged1d::{DefaultFormatting, KeyPointHint};
use plotters::prelude::*;

use super::row::Row;
use crate::output;

const PANEL: (u32, u32) = (480, 340);
/// Each transport is a row of panels, which costs a hundred times the result that names it.
const MOST_TRANSPORTS: usize = 100;
/// They stay apart for the colour-blind too.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(60, 60, 60),
];

/// A panel's curves, by their name and whether they are from the old results. Each has a value for each size.
type Curves = IndexMap<(String, bool), BTreeMap<usize, f64>>;

/// Draws `old` dashed, on the panels that `rows` have. Size 0 has no place on these axes.
pub fn draw(path: &Path, rows: &[Row], old: &[Row]) -> Result<()> {
    let mut panels: IndexMap<(&str, bool), Curves> = IndexMap::new();
    for (row, is_old) in rows.iter().map(|row| (row, false)).chain(old.iter().map(|row| (row, true))) {
        let (setup, stream) = (&row.setup, row.setup.test.is_stream());
        let panel = (setup.transport.as_str(), stream);
        if setup.size > 0 && (!is_old || panels.contains_key(&panel)) {
            let name = setup.label.clone().unwrap_or_else(|| setup.title());
            let value = if stream { row.megabytes_per_s() } else { row.mean_us };
            panels.entry(panel).or_default().entry((name, is_old)).or_default().insert(setup.size, value);
        }
    }
    ensure!(!panels.is_empty(), "--plot: there is nothing to draw, as size 0 has no place on a logarithmic axis");
    let transports: IndexSet<_> = panels.keys().map(|panel| panel.0).collect();
    ensure!(
        transports.len() <= MOST_TRANSPORTS,
        "--plot: the results name {} transports, and a picture holds {MOST_TRANSPORTS}",
        transports.len()
    );
    let mut kinds: IndexSet<_> = panels.keys().map(|panel| panel.1).collect();
    kinds.sort();

    let mut svg = String::new();
    let size = (PANEL.0 * kinds.len() as u32, PANEL.1 * transports.len() as u32);
    let picture = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    picture.fill(&WHITE)?;
    let places = transports.iter().flat_map(|&transport| kinds.iter().map(move |&stream| (transport, stream)));
    for (area, place) in picture.split_evenly((transports.len(), kinds.len())).into_iter().zip(places) {
        panels.get(&place).into_iter().try_for_each(|curves| draw_panel(&area, place, curves))?;
    }
    picture.present()?;
    drop(picture);
    std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
}

fn draw_panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    (transport, stream): (&str, bool),
    curves: &Curves,
) -> Result<()> {
    let points = || curves.values().flatten();
    let sizes = Axis::over(points().map(|(&size, _)| size as f64), (0..64).map(|power| 2f64.powi(power)));
    let steps = (-16..40).flat_map(|power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power)));
    let values = Axis::over(points().map(|(_, &value)| value), steps);
    let (title, unit, corner) = match stream {
        true => ("bandwidth (higher is better)", "MB/s", SeriesLabelPosition::LowerRight),
        false => ("latency (lower is better)", "microseconds", SeriesLabelPosition::UpperLeft),
    };
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{} {title}", output::one_line(transport)), ("sans-serif", 19))
        .margin(10)
        .margin_right(24)
        .x_label_area_size(40)
        .y_label_area_size(66)
        .build_cartesian_2d(sizes, values)?;
    chart
        .configure_mesh()
        .label_style(("sans-serif", 14))
        .light_line_style(TRANSPARENT)
        .bold_line_style(BLACK.mix(0.12))
        .x_desc("message size")
        .y_desc(unit)
        .x_label_formatter(&|&size| output::size(size as usize))
        .y_label_formatter(&|&value| (value as f32).to_string())
        .draw()?;
    let names: IndexSet<_> = curves.keys().map(|curve| &curve.0).collect();
    for ((name, is_old), curve) in curves {
        let colour = COLOURS[names.get_index_of(name).unwrap_or(0) % COLOURS.len()];
        let style = colour.mix(if *is_old { 0.45 } else { 1.0 }).stroke_width(2);
        let points: Vec<_> = curve.iter().map(|(&size, &value)| (size as f64, value)).collect();
        chart.draw_series(points.iter().map(|&point| Circle::new(point, 2, style.filled())))?;
        let (drawn, name) = match is_old {
            true => (chart.draw_series(DashedLineSeries::new(points, 5, 4, style))?, format!("{name}, old")),
            false => (chart.draw_series(LineSeries::new(points, style))?, name.clone()),
        };
        drawn.label(output::one_line(&name)).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    Ok(legend.position(corner).label_font(("sans-serif", 15)).background_style(WHITE.mix(0.8)).draw()?)
}

/// A logarithmic axis whose ticks are round numbers, however narrow or wide the range is.
struct Axis {
    range: Range<f64>,
    ticks: Vec<f64>,
}

impl Axis {
    const MOST_TICKS: usize = 8;

    fn over(values: impl Iterator<Item = f64>, round: impl Iterator<Item = f64>) -> Self {
        let (least, most) = values.fold((f64::MAX, 0f64), |(least, most), value| (least.min(value), most.max(value)));
        let range = least / 1.6..most * 1.6;
        let ticks: Vec<_> = round.filter(|tick| range.contains(tick)).collect();
        // Every third of 1, 2, 5, 10 is evenly spaced, and every second is not.
        let step = if ticks.len() <= Self::MOST_TICKS { 1 } else { 3 * ticks.len().div_ceil(3 * Self::MOST_TICKS) };
        let first = ticks.iter().take(3).position(|tick| (tick.log10() - tick.log10().round()).abs() < 1e-9);
        let first = first.filter(|_| step > 1).unwrap_or(0);
        Self { ticks: ticks.into_iter().skip(first).step_by(step).collect(), range }
    }
}

impl Ranged for Axis {
    type FormatOption = DefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        let share = (value / self.range.start).ln() / (self.range.end / self.range.start).ln();
        from + (share * f64::from(to - from)).round() as i32
    }

    fn key_points<Hint: KeyPointHint>(&self, _: Hint) -> Vec<f64> {
        self.ticks.clone()
    }

    fn range(&self) -> Range<f64> {
        self.range.clone()
    }
}
