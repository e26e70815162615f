//! A service unit.

use std::path::Path;

use super::{Export, Word};
use crate::report::printable;
use crate::vllm::secrets;

/// What systemd gives a service that sets none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

pub fn render(export: &Export) -> String {
    let mut lines: Vec<String> =
        ["[Unit]", "Description=vLLM", "Wants=network-online.target", "After=network-online.target", "", "[Service]"]
            .map(Into::into)
            .into();
    let mut words = Vec::new();
    match export.record.working_dir.as_deref() {
        // This setting takes no quotes or escapes, loses spaces at its end, and is continued by a backslash there.
        Some(folder) if printable(folder) == folder => {
            let end = if folder.ends_with(['\\', ' ']) { "/" } else { "" };
            lines.push(format!("WorkingDirectory={}{end}", folder.replace('%', "%%")));
        }
        Some(folder) => words.extend(["/usr/bin/env", "-C", folder].map(argument)),
        None => {}
    }
    lines.extend(bin(export).map(|bin| format!("Environment={}", quote(&format!("PATH={bin}:{DEFAULT_PATH}")))));
    let caches = export.record.caches.iter().filter(|(name, _)| !export.variables.contains_key(*name));
    for (name, value) in caches.map(|(name, folder)| (name.as_str(), Word::Text(folder))).chain(export.env()) {
        if let Word::Text(value) = value {
            lines.push(format!("Environment={}", quote(&format!("{name}={value}"))));
        }
    }
    lines.extend(export.set.unset().iter().map(|name| format!("UnsetEnvironment={}", quote(name))));
    // The first release stored a wrapper's secrets as they were.
    let (program, mut needed) = secrets::wrapper_with_references(&export.record.program);
    let with_references = |word: &String| {
        let references = needed.iter().map(|name| secrets::reference(name));
        references.fold(argument(word), |word, reference| word.replace(&format!("${reference}"), &reference))
    };
    words.extend(program.iter().map(with_references));
    needed.extend(export.set.secrets.iter().cloned());
    needed.sort();
    needed.dedup();
    if !needed.is_empty() {
        lines.push(format!("# This file must set {}.", needed.join(" and ")));
        lines.push("EnvironmentFile=/etc/vllm/secrets.env".into());
    }
    words.extend(export.set.form().subcommand().map(argument));
    words.extend(export.args().map(|word| match word {
        Word::Text(text) => argument(text),
        Word::Secret(name) => secrets::reference(name),
    }));
    lines.push(format!("ExecStart={}", words.join(" ")));
    lines.extend(
        [
            "# vLLM exits 0 when its engine dies.",
            "Restart=always",
            "KillMode=mixed",
            "",
            "[Install]",
            "WantedBy=multi-user.target",
            "",
        ]
        .map(Into::into),
    );
    lines.join("\n")
}

/// The folder of vLLM's tools, unless every service has it.
fn bin<'a>(export: &'a Export) -> Option<&'a str> {
    let beside_program = || Path::new(export.record.program.first()?).parent()?.to_str();
    let bin = export.record.bin.as_deref().or_else(beside_program)?;
    (!DEFAULT_PATH.split(':').any(|folder| folder == bin)).then_some(bin)
}

/// Only a command line expands `$`.
fn argument(text: &str) -> String {
    quote(&text.replace('$', "$$"))
}

fn quote(text: &str) -> String {
    if crate::shell::quote(text) == text {
        return text.to_owned();
    }
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '%' => "%%".into(),
        '\n' => r"\n".into(),
        _ if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        _ => c.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}
