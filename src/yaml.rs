//! What is common to every YAML file that we read: its limits, and the slips that break it.

pub const MOST_BYTES: u64 = 256 * 1024;
pub const MOST_DEPTH: usize = 64;

/// The parser takes quadratic time in the depth of brackets, so count them first.
pub fn check_nesting(text: &str) -> Result<(), String> {
    let mut depth = 0_usize;
    for (number, line) in text.lines().enumerate().filter(|(_, line)| !line.trim_start().starts_with('#')) {
        for byte in line.bytes() {
            match byte {
                b'[' | b'{' => depth += 1,
                b']' | b'}' => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth > MOST_DEPTH {
                return Err(format!("line {} is nested more than {MOST_DEPTH} levels deep", number + 1));
            }
        }
    }
    Ok(())
}

/// A clause to follow the error of a file that was refused, since the parser's own words never name these.
pub fn slip_in(text: &str) -> String {
    let slip = |(index, line): (usize, &str)| {
        let (code, indent) = (line.split('#').next()?, &line[..line.len() - line.trim_start().len()]);
        let problem = match code {
            _ if code.starts_with("```") => "is a Markdown fence: delete it",
            _ if code.contains('\u{a0}') => "has a no-break space, as text from a web page does: type a plain one",
            _ if indent.contains('\t') && !code.trim().is_empty() => "is indented with a tab: use spaces",
            _ => return None,
        };
        Some(format!("; line {} {problem}", index + 1))
    };
    text.lines().enumerate().find_map(slip).unwrap_or_default()
}
