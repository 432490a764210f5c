//! `weftline info`. It opens a real context and a real worker, so it cannot disagree with them.

use std::fmt::Write;

use anyhow::Result;
use serde_json::{Value, json};
use weftline::{Context, DeviceInfo, IgnoredVariable, SettingInfo, TransportInfo};

use crate::output;

const EXAMPLES: &str = "Examples:
  weftline info
  WEFTLINE_TCP_IF_INCLUDE='ib*' weftline info    # what a setting leaves to use";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Arguments {
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn main(arguments: &Arguments) -> Result<()> {
    // SAFETY: no operation is made on this context, so nothing is cached.
    let context = unsafe { weftline::builder().allow_invalidate_cache() }.build()?;
    let worker = context.worker();
    let transports = worker.as_ref().map_or_else(|_| context.transports(), |worker| worker.transports());
    let show = if arguments.json { as_json } else { as_text };
    output::print(&show(&transports, &context))?;
    Ok(worker.map(drop)?)
}

fn as_text(transports: &[TransportInfo], context: &Context) -> String {
    let mut text = String::from("Transports, best first\n");
    let verdict = |why: &Option<String>| why.as_ref().map_or("usable".into(), |why| format!("not usable: {why}"));
    let mut line = |depth: usize, name: &str, value: &str| _ = writeln!(text, "{:1$}{name}: {value}", "", 2 * depth);
    for transport in transports {
        line(1, transport.name, &verdict(&transport.unavailable));
        transport.capabilities.iter().for_each(|(name, value)| line(2, name, value));
        for device in &transport.devices {
            line(2, &format!("device {}", device.name), &verdict(&device.unusable));
            device.facts.iter().for_each(|(name, value)| line(3, name, value));
        }
    }
    text += "\nSettings\n";
    for setting in context.settings() {
        let default = if setting.default.is_empty() { "unset" } else { setting.default };
        _ = writeln!(text, "  {}={} (default: {default})\n      {}", setting.name, setting.value, setting.help);
    }
    if !context.ignored_variables().is_empty() {
        text += "\nIgnored variables\n";
    }
    for variable in context.ignored_variables() {
        _ = writeln!(text, "  {}: {}", variable.name, variable.reason);
    }
    text
}

fn as_json(transports: &[TransportInfo], context: &Context) -> String {
    let pairs = |pairs: &[(&str, String)]| {
        pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Value>()
    };
    let device = |device: &DeviceInfo| json!({"name": device.name, "usable": device.unusable.is_none(), "reason": device.unusable, "facts": pairs(&device.facts)});
    let transport = |transport: &TransportInfo| {
        json!({
            "name": transport.name,
            "usable": transport.unavailable.is_none(),
            "reason": transport.unavailable,
            "capabilities": pairs(&transport.capabilities),
            "devices": transport.devices.iter().map(device).collect::<Value>(),
        })
    };
    let setting = |setting: &SettingInfo| json!({"name": setting.name, "value": setting.value, "default": setting.default, "help": setting.help});
    let ignored = |variable: &IgnoredVariable| json!({"name": variable.name, "reason": variable.reason});
    let all = json!({
        "format": output::FORMAT,
        "transports": transports.iter().map(transport).collect::<Value>(),
        "settings": context.settings().iter().map(setting).collect::<Value>(),
        "ignored": context.ignored_variables().iter().map(ignored).collect::<Value>(),
    });
    format!("{all}\n")
}
