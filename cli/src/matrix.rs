//! A picture of one figure for each pair of ranks: the hue is the pair's transport, and the shade is the figure.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use serde::{Deserialize, Serialize};
use weftline::snapshot::Bytes;

use crate::{output, words};

/// In a job with more ranks than this, a cell stands for several pairs.
const MOST_CELLS: usize = 128;
/// With at most this many ranks, each cell shows its figure.
const MOST_WITH_FIGURES: usize = 10;
/// A transport with less than this share of the cells has each of them ringed.
const RARE: f64 = 0.03;
/// The legend lists this many transports, and names the pairs of one that has no more than this.
const MOST_IN_LEGEND: usize = 7;
const MOST_NAMED: usize = 6;
/// The grid's greatest side, its corner, and the room for the legend, in pixels.
const SIDE: i32 = 640;
const CORNER: (i32, i32) = (84, 104);
const LEGEND: i32 = 250;

type Canvas<'a> = DrawingArea<SVGBackend<'a>, Shift>;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Figure {
    /// A cell shows the sum of its pairs.
    Bytes,
    /// A cell shows the slowest of its pairs.
    MegabytesPerSecond,
}

/// Its size is bounded, however many ranks there are.
#[derive(Serialize, Deserialize)]
pub struct Matrix {
    figure: Figure,
    ranks: usize,
    transports: BTreeMap<String, Layer>,
}

#[derive(Default, Serialize, Deserialize)]
struct Layer {
    /// Each direction counts as one.
    pairs: usize,
    /// The sender and the receiver of some of them.
    examples: BTreeSet<(usize, usize)>,
    /// By cell, row after row.
    cells: BTreeMap<usize, f64>,
}

impl Figure {
    fn combine(self, a: f64, b: f64) -> f64 {
        match self {
            Self::Bytes => a + b,
            Self::MegabytesPerSecond => a.min(b),
        }
    }

    fn text(self, value: f64) -> String {
        match self {
            Self::Bytes => Bytes(value as u64).to_string(),
            Self::MegabytesPerSecond => format!("{value:.*} MB/s", usize::from(value < 10.0)),
        }
    }
}

/// The hues stay apart for the colour-blind too.
fn hue(transport: &str) -> RGBColor {
    match transport {
        "shm" => RGBColor(0, 114, 178),
        "tcp" => RGBColor(213, 74, 0),
        "mlx5" => RGBColor(0, 138, 100),
        "verbs" => RGBColor(110, 140, 0),
        "udapl" => RGBColor(170, 80, 150),
        _ => RGBColor(70, 70, 70),
    }
}

/// `depth` runs from 0 to 1. The palest shade still shows its hue.
fn shade(RGBColor(red, green, blue): RGBColor, depth: f64) -> RGBColor {
    let blend = |channel: u8| 255 - (f64::from(255 - channel) * (0.3 + 0.7 * depth)) as u8;
    RGBColor(blend(red), blend(green), blend(blue))
}

fn write(canvas: &Canvas<'_>, text: &str, size: i32, at: (i32, i32), anchor: HPos, colour: RGBColor) -> Result<()> {
    let style = ("sans-serif", size).into_font().color(&colour).pos(Pos::new(anchor, VPos::Center));
    Ok(canvas.draw_text(&output::one_line(text), &style, at)?)
}

impl Matrix {
    pub fn new(figure: Figure, ranks: usize) -> Self {
        Self { figure, ranks: ranks.max(1), transports: BTreeMap::new() }
    }

    fn ranks_a_cell(&self) -> usize {
        self.ranks.div_ceil(MOST_CELLS)
    }

    fn cells_a_side(&self) -> usize {
        self.ranks.div_ceil(self.ranks_a_cell())
    }

    /// Both ranks are below the number of ranks.
    pub fn add(&mut self, from: usize, to: usize, transport: &str, value: f64) {
        if value > 0.0 {
            let cell = from / self.ranks_a_cell() * self.cells_a_side() + to / self.ranks_a_cell();
            let layer = Layer { pairs: 1, examples: [(from, to)].into(), cells: [(cell, value)].into() };
            self.add_layer(transport.into(), layer);
        }
    }

    /// Adds another matrix of the same job.
    pub fn merge(&mut self, other: Self) {
        for (transport, layer) in other.transports {
            self.add_layer(transport, layer);
        }
    }

    fn add_layer(&mut self, transport: String, new: Layer) {
        let layer = self.transports.entry(transport).or_default();
        layer.pairs += new.pairs;
        layer.examples.extend(new.examples.into_iter().take(MOST_NAMED - layer.examples.len()));
        for (cell, value) in new.cells {
            layer.cells.entry(cell).and_modify(|old| *old = self.figure.combine(*old, value)).or_insert(value);
        }
    }

    /// `label` gives the text at a rank's row and column.
    pub fn draw(&self, path: &Path, title: &str, label: impl Fn(usize) -> String) -> Result<()> {
        let step = (SIDE / self.cells_a_side() as i32).min(100);
        let side = step * self.cells_a_side() as i32;
        let size = (CORNER.0 + side.max(400) + LEGEND, CORNER.1 + side.max(400) + 20);
        let mut svg = String::new();
        let canvas = SVGBackend::with_string(&mut svg, (size.0 as u32, size.1 as u32)).into_drawing_area();
        canvas.fill(&WHITE)?;
        write(&canvas, title, 22, (20, 26), HPos::Left, BLACK)?;
        self.draw_axes(&canvas, step, &label)?;
        // Where a cell has two transports, the rarer one is drawn last, and so is the one that shows.
        let mut layers: Vec<_> = self.transports.iter().collect();
        layers.sort_by_key(|(_, layer)| std::cmp::Reverse(layer.pairs));
        self.draw_cells(&canvas, step, &layers)?;
        self.draw_legend(&canvas, CORNER.0 + side + 30, &layers, &label)?;
        canvas.present()?;
        drop(canvas);
        std::fs::write(path, svg).with_context(|| format!("cannot write {}", path.display()))
    }

    /// The ends of the logarithmic scale. It spans a factor of ten at least, so that noise does not look like a fault.
    fn scale(&self) -> (f64, f64) {
        let values = || self.transports.values().flat_map(|layer| layer.cells.values().copied());
        let most = values().fold(f64::MIN_POSITIVE, f64::max);
        (values().fold(most / 10.0, f64::min), most)
    }

    fn draw_axes(&self, canvas: &Canvas<'_>, step: i32, label: impl Fn(usize) -> String) -> Result<()> {
        let ((left, top), side) = (CORNER, step * self.cells_a_side() as i32);
        canvas.draw(&Rectangle::new([(left, top), (left + side, top + side)], RGBColor(244, 244, 244).filled()))?;
        write(canvas, "receiver", 17, (left + side / 2, top - 38), HPos::Center, BLACK)?;
        write(canvas, "sender", 17, (left - 8, top - 14), HPos::Right, BLACK)?;
        for cell in (0..self.cells_a_side()).step_by(self.cells_a_side().div_ceil(16).next_power_of_two()) {
            let (text, middle) = (label(cell * self.ranks_a_cell()), cell as i32 * step + step / 2);
            write(canvas, &text, 15, (left + middle, top - 14), HPos::Center, BLACK)?;
            write(canvas, &text, 15, (left - 8, top + middle), HPos::Right, BLACK)?;
        }
        Ok(())
    }

    fn draw_cells(&self, canvas: &Canvas<'_>, step: i32, layers: &[(&String, &Layer)]) -> Result<()> {
        let ((least, most), gap) = (self.scale(), i32::from(step > 8));
        let all_cells: usize = layers.iter().map(|(_, layer)| layer.cells.len()).sum();
        for (transport, layer) in layers {
            for (cell, &value) in &layer.cells {
                let (row, column) = ((cell / self.cells_a_side()) as i32, (cell % self.cells_a_side()) as i32);
                let (left, top) = (CORNER.0 + column * step, CORNER.1 + row * step);
                let (middle, depth) = ((left + step / 2, top + step / 2), (value / least).ln() / (most / least).ln());
                let colour = shade(hue(transport), depth);
                canvas.draw(&Rectangle::new([(left, top), (left + step - gap, top + step - gap)], colour.filled()))?;
                if self.ranks <= MOST_WITH_FIGURES {
                    let ink = if depth > 0.6 { WHITE } else { BLACK };
                    write(canvas, &self.figure.text(value), (step / 6).min(16), middle, HPos::Center, ink)?;
                } else if (layer.cells.len() as f64) < RARE * all_cells as f64 {
                    canvas.draw(&Circle::new(middle, (step * 3 / 4).max(10), hue(transport).stroke_width(3)))?;
                }
            }
        }
        Ok(())
    }

    fn draw_legend(
        &self,
        canvas: &Canvas<'_>,
        left: i32,
        layers: &[(&String, &Layer)],
        label: impl Fn(usize) -> String,
    ) -> Result<()> {
        const SHADES: i32 = 10;
        const WIDTH: i32 = 19;
        let mut top = CORNER.1;
        if layers.is_empty() {
            return write(canvas, "no traffic", 17, (left, top + 8), HPos::Left, BLACK);
        }
        for (transport, layer) in layers.iter().take(MOST_IN_LEGEND) {
            let text = format!("{transport:.12}: {}", words::count(layer.pairs, "direction"));
            write(canvas, &text, 17, (left, top + 8), HPos::Left, BLACK)?;
            for at in 0..SHADES {
                let corners = [(left + at * WIDTH, top + 20), (left + (at + 1) * WIDTH, top + 36)];
                let colour = shade(hue(transport), f64::from(at) / f64::from(SHADES - 1));
                canvas.draw(&Rectangle::new(corners, colour.filled()))?;
            }
            top += 48;
        }
        let (least, most) = self.scale();
        write(canvas, &self.figure.text(least), 15, (left, top), HPos::Left, BLACK)?;
        write(canvas, &self.figure.text(most), 15, (left + SHADES * WIDTH, top), HPos::Right, BLACK)?;
        let mut lines = vec!["logarithmic shades".to_owned()];
        if self.ranks_a_cell() > 1 {
            lines.push(format!("a cell is {0} by {0} ranks", self.ranks_a_cell()));
        }
        // A small cell's ranks cannot be read off the axes.
        if let [_, .., (transport, rarest)] = layers
            && rarest.pairs <= MOST_NAMED
        {
            let name = |&(from, to): &(usize, usize)| format!("{transport:.12} from {} to {}", label(from), label(to));
            lines.extend(rarest.examples.iter().map(name));
        }
        for (number, line) in (1..).zip(lines) {
            write(canvas, &line, 15, (left, top + 22 * number), HPos::Left, BLACK)?;
        }
        Ok(())
    }
}
