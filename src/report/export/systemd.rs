//! A service unit.

use super::{Export, Word};
use crate::report::printable;

pub fn render(export: &Export) -> String {
    let mut lines: Vec<String> =
        ["[Unit]", "Description=vLLM", "Wants=network-online.target", "After=network-online.target", "", "[Service]"]
            .map(Into::into)
            .into();
    // This setting takes no quotes.
    let folder = export.record.working_dir.iter().map(|folder| printable(folder).replace('%', "%%"));
    lines.extend(folder.map(|folder| format!("WorkingDirectory={folder}")));
    for (name, value) in export.env() {
        if let Word::Text(value) = value {
            lines.push(format!("Environment={}", quote(&format!("{name}={value}"))));
        }
    }
    if !export.set.secrets.is_empty() {
        lines.push(format!("# This file must set {}.", export.set.secrets.join(" and ")));
        lines.push("EnvironmentFile=/etc/vllm/secrets.env".into());
    }
    let words =
        export.record.program.iter().map(|text| Word::Text(text)).chain([Word::Text("serve")]).chain(export.args());
    let words = words.map(|word| match word {
        // Only a command line expands `$`.
        Word::Text(text) => quote(&text.replace('$', "$$")),
        Word::Secret(name) => format!("${{{name}}}"),
    });
    lines.push(format!("ExecStart={}", words.collect::<Vec<_>>().join(" ")));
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
