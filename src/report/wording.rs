//! Some launchers, such as vector-inference, take `error:` or `traceback` on standard error for the server's end.

use std::fmt::Write;

/// Each word in lower case, how many of its bytes stay, and what stands in place of the rest.
const ALARMS: [(&str, usize, &str); 2] = [("error:", 5, " -"), ("traceback", 5, "-back")];

/// The text without those words, in any case. Files and standard output keep the exact text.
pub fn for_stderr(text: &str) -> String {
    ALARMS.into_iter().fold(text.to_owned(), |text, (word, kept, rest)| {
        let (mut reworded, mut copied) = (String::new(), 0);
        for (at, _) in text.to_ascii_lowercase().match_indices(word) {
            let _ = write!(reworded, "{}{rest}", &text[copied..at + kept]);
            copied = at + word.len();
        }
        reworded + &text[copied..]
    })
}
