//! The limits that every YAML file is held to before it is parsed.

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
