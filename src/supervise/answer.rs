//! Whether a server's answers make sense. Any sound language model goes on with a text that repeats, and it can do so
//! only by reading its cache.

use std::time::Duration;

use serde_json::json;
use tokio::time::timeout;

use super::api::{self, COMPLETIONS, RequestError};
use super::http::Client;

/// The words are short, so that no single token gets far. The second text is sent only if the first is not continued.
const TEXTS: [&str; 2] = [
    "The old cat sat by the red door and saw a boy run up the hill to fly his new kite in the wind. ",
    "We put six eggs in a blue box and took it on the bus to see my aunt at her farm by the sea. ",
];
/// For each reply. Readiness waits for this check, which a user may never have asked for.
const TIMEOUT: Duration = Duration::from_secs(60);
const REPEATS: usize = 5;
/// How much of the last repeat the prompt has.
const OPENING_WORDS: usize = 3;
/// Enough for the run below even where each token is one byte.
const REPLY_TOKENS: u64 = 32;
/// A reply is sound if this many letters in a row are the text's. The first token alone can be right without the cache.
const SOUND_LETTERS: usize = 16;

#[derive(Debug, PartialEq, Eq)]
pub enum Answer {
    Sound,
    Nonsense(Reply),
    /// With the reason why there is nothing to judge.
    Unknown(String),
}

#[derive(Debug, PartialEq, Eq)]
pub struct Reply {
    pub text: String,
    /// A model that is trained for one task, as a guard is, gives its verdict on any text and ends its turn.
    pub has_ended_turn: bool,
}

/// Nonsense takes a readable wrong reply to every text.
pub async fn check(client: &Client, model: &str) -> Answer {
    let mut answer = Answer::Sound;
    for text in TEXTS {
        answer = ask(client, model, text).await.map_or_else(Answer::Unknown, |reply| judge(text, reply));
        if !matches!(answer, Answer::Nonsense(_)) {
            break;
        }
    }
    answer
}

async fn ask(client: &Client, model: &str, text: &str) -> Result<Reply, String> {
    let request = json!({
        "model": model,
        "prompt": text.repeat(REPEATS) + split(text).0,
        "max_tokens": REPLY_TOKENS,
        "temperature": 0,
        // A model's own defaults may punish the very repetition that we ask for.
        "repetition_penalty": 1,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        // Logits that are not numbers give token 0, which is often a special one.
        "skip_special_tokens": false,
    });
    let reply = timeout(TIMEOUT, api::post_json(client, COMPLETIONS, &request)).await;
    let reply = reply.map_err(|_| format!("no reply came in {}", crate::text::duration(TIMEOUT)))?;
    let reply = reply.map_err(RequestError::into_text)?;
    let choice = &reply["choices"][0];
    let text = choice["text"].as_str().ok_or("the reply has no text")?.to_owned();
    Ok(Reply { text, has_ended_turn: choice["finish_reason"] == "stop" })
}

/// The opening that ends the prompt, and what should follow it.
fn split(text: &str) -> (&str, &str) {
    text.split_at(text.match_indices(' ').nth(OPENING_WORDS - 1).map_or(0, |(at, _)| at))
}

fn judge(text: &str, reply: Reply) -> Answer {
    let (written, repeated) = (letters(&reply.text), letters(&text.repeat(2)));
    if written.windows(SOUND_LETTERS).any(|run| repeated.windows(SOUND_LETTERS).any(|other| run == other)) {
        return Answer::Sound;
    }
    // A model may end its turn, and a server may cap its replies.
    let is_short = reply.text.chars().count() < SOUND_LETTERS;
    let is_right_so_far = !reply.text.trim().is_empty() && split(text).1.trim().starts_with(reply.text.trim());
    if is_short || is_right_so_far {
        Answer::Unknown("the reply is too short to judge".into())
    } else {
        Answer::Nonsense(reply)
    }
}

/// Tokenizers differ in case, spaces and punctuation.
fn letters(text: &str) -> Vec<char> {
    text.chars().filter(char::is_ascii_alphanumeric).map(|letter| letter.to_ascii_lowercase()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judged(reply: &str) -> Answer {
        judge(TEXTS[0], Reply { text: reply.into(), has_ended_turn: false })
    }

    #[test]
    fn a_continuation_is_sound_however_it_is_spelt() {
        for reply in [
            " sat by the red door and saw a boy",
            "s at b y the r ed do or and s aw",
            "ĠsatĠbyĠtheĠredĠdoorĠandĠsaw",
            " SAT BY THE RED DOOR, AND SAW",
            " sat by the red door and then it rained all day.",
            "\n\n<think>The user repeats: the old cat sat by the red door",
            " in the wind. The old cat sat",
        ] {
            assert_eq!(judged(reply), Answer::Sound, "{reply}");
        }
    }

    #[test]
    fn a_short_reply_accuses_nothing() {
        for reply in ["", "\n", ".", " sat", " sat by the red door", "\n\nsafe", "\n\nunsafe\nS1", "Yes"] {
            assert!(matches!(judged(reply), Answer::Unknown(_)), "{reply}");
        }
    }

    #[test]
    fn what_a_spoiled_cache_gives_is_nonsense() {
        let repeated = ["!", "\n", " the", " sat", "<unk>", " by the", "的"].map(|token| token.repeat(32));
        for reply in repeated.iter().map(String::as_str).chain([" sat pérd 1 1 0 of of, in a the ."]) {
            assert!(matches!(judged(reply), Answer::Nonsense(_)), "{reply}");
        }
    }
}
