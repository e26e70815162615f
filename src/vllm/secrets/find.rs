//! Tells a secret by its name, and finds those inside JSON, URLs, connection strings and headers.

use std::ops::Range;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::Value;

/// Before `token`, these words make it a piece of text or a unit, as in `eos_token` and `bytes_per_token`.
#[rustfmt::skip]
const HARMLESS_BEFORE_TOKEN: &[&str] = &[
    "per", "from", "eos", "bos", "pad", "unk", "sep", "cls", "mask", "image", "video", "audio", "vision", "start", "end",
    "stop", "special", "think", "first", "last", "next", "true", "false", "implicit", "max", "min", "num",
];
/// Before `key`, these words make it a name to look something up by.
const HARMLESS_BEFORE_KEY: [&str; 8] = ["cache", "hash", "sort", "partition", "routing", "input", "output", "public"];
/// A name that ends so tells where a secret is kept.
const PATH_WORDS: [&str; 4] = ["file", "path", "dir", "directory"];
const SECRET_LAST_WORDS: [&str; 7] = ["pass", "pwd", "auth", "bearer", "cookie", "sas", "jwt"];
/// These count however the name's words are joined.
#[rustfmt::skip]
const SECRET_ENDINGS: &[&str] = &[
    "apikey", "apikeys", "accesskey", "accesskeyid", "privatekey", "accountkey", "apitoken", "accesstoken", "authtoken",
    "sessiontoken", "securitytoken", "refreshtoken", "bearertoken", "hftoken", "signature", "connectionstring",
];
const SECRET_ANYWHERE: [&str; 6] = ["secret", "password", "passwd", "passphrase", "credential", "authorization"];
/// The part before the `@` of a URL is a user's name if it is shorter than this, and else a token.
const SHORTEST_URL_TOKEN: usize = 16;

/// Where one word ends and the next begins, in `camelCase` and in `SASToken`.
static WORD_BREAK: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("([a-z0-9])([A-Z])|([A-Z])([A-Z][a-z])").expect("a fixed pattern"));

/// What stands before a value: `Name=`, a header, or a quoted name and a colon as in JSON and in Python.
static NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"([A-Za-z0-9_.-]+)(?:=|\\?['"] ?: ?)|((?i-u:authorization|x-[a-z-]+)): ?(?:(?i-u:bearer|basic) )?"#)
        .expect("a fixed pattern")
});

/// Whether a variable, flag or JSON key is named like a secret.
pub fn is_secret_name(name: &str) -> bool {
    let name = WORD_BREAK.replace_all(name, "${1}${3}_${2}${4}").to_lowercase();
    let words: Vec<_> = name.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let joined = words.concat();
    match words[..] {
        [.., last] if PATH_WORDS.contains(&last) => false,
        _ if SECRET_ANYWHERE.iter().any(|word| joined.contains(word)) => true,
        [.., kind, "token"] => !HARMLESS_BEFORE_TOKEN.contains(&kind),
        [.., kind, "key"] => !HARMLESS_BEFORE_KEY.contains(&kind),
        ["token" | "key"] => true,
        [.., last] => SECRET_LAST_WORDS.contains(&last) || SECRET_ENDINGS.iter().any(|ending| joined.ends_with(ending)),
        [] => false,
    }
}

/// The secrets inside a value.
pub fn embedded(text: &str) -> Vec<String> {
    match serde_json::from_str(text) {
        Ok(value @ (Value::Object(_) | Value::Array(_))) => in_json(&value, false),
        // A chat template's assignments are code.
        _ if text.contains("{%") => in_urls(text),
        _ => in_urls(text).into_iter().chain(named_values(text).into_iter().map(|at| text[at].to_owned())).collect(),
    }
}

fn in_json(value: &Value, is_secret: bool) -> Vec<String> {
    match value {
        // Such as `<|im_end|>` or `[CLS]`, under a key that we do not know.
        Value::String(text) if text.starts_with(['<', '[']) && text.ends_with(['>', ']']) && !text.contains('"') => {
            vec![]
        }
        Value::String(text) if is_secret && !text.is_empty() => [vec![text.clone()], embedded(text)].concat(),
        Value::String(text) => embedded(text),
        Value::Number(number) if is_secret && number.to_string().len() >= 6 => vec![number.to_string()],
        Value::Array(items) => items.iter().flat_map(|item| in_json(item, is_secret)).collect(),
        Value::Object(map) => {
            map.iter().flat_map(|(key, item)| in_json(item, is_secret || is_secret_name(key))).collect()
        }
        _ => vec![],
    }
}

/// Where the values stand that follow a secret's name, in order.
pub fn named_values(text: &str) -> Vec<Range<usize>> {
    let mut found: Vec<Range<usize>> = Vec::new();
    for names in NAME.captures_iter(text) {
        let (whole, name) = (names.get_match(), names.get(1).or(names.get(2)).map_or("", |name| name.as_str()));
        if found.last().is_some_and(|last| whole.start() < last.end) || !is_secret_name(name) {
            continue;
        }
        let value = first_value(&text[whole.end()..]);
        let value = whole.end() + value.start..whole.end() + value.end;
        let is_placeholder = text[value.clone()].starts_with(['$', '<', '*']) || is_keyword(&text[value.clone()]);
        found.extend((!is_placeholder).then_some(value));
    }
    found
}

fn is_keyword(value: &str) -> bool {
    ["", "none", "null", "true", "false"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// What stands in quotes or brackets, or else up to the next separator.
fn first_value(text: &str) -> Range<usize> {
    let pairs = [("\\\"", "\\\""), ("\"", "\""), ("'", "'"), ("{", "}"), ("[", "]")];
    let is_separator = |c: char| c.is_whitespace() || ";,&'\"`)}".contains(c);
    let Some((open, close)) = pairs.into_iter().find(|(open, _)| text.starts_with(open)) else {
        return 0..text.find(is_separator).unwrap_or(text.len());
    };
    let line = text[open.len()..].lines().next().unwrap_or_default();
    open.len()..open.len() + line.find(close).unwrap_or(line.len())
}

/// Passwords, tokens in place of a user, and the keys and signatures of a query.
pub fn in_urls(text: &str) -> Vec<String> {
    let mut found = Vec::new();
    for rest in text.split("://").skip(1) {
        let url = rest.split([' ', '\n', '\r', '"', '\'']).next().unwrap_or_default();
        let authority = url.split(['/', '?']).next().unwrap_or_default();
        match authority.rsplit_once('@').map(|(user, _)| (user, user.split_once(':'))) {
            Some((_, Some((_, password)))) if !password.is_empty() => found.push(password),
            Some((user, _)) if user.len() >= SHORTEST_URL_TOKEN => found.push(user.trim_end_matches(':')),
            _ => {}
        }
        let parameters = url.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
        let pairs = parameters.filter_map(|parameter| parameter.split_once('='));
        found.extend(
            pairs.filter(|(name, _)| is_secret_name(name) || name.eq_ignore_ascii_case("sig")).map(|(_, value)| value),
        );
    }
    found.into_iter().filter(|secret| !secret.is_empty()).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_secret_in_any_spelling() {
        let secret = "sessionToken SessionToken sessiontoken SESSION-TOKEN aws.session.token SASToken accessKeyId apiKey \
            x-api-key AccountKey Ocp-Apim-Subscription-Key clientSecret PGPASSWORD redisPass Pwd connectionString";
        assert_eq!(secret.split(' ').find(|name| !is_secret_name(name)), None);
        let plain = "eosToken max_tokens tokenizer ssl-keyfile secretPath cacheKey bypass passes author KEYBOARD";
        assert_eq!(plain.split(' ').find(|name| is_secret_name(name)), None);
    }

    #[test]
    fn a_secret_is_found_in_whatever_holds_it() {
        for text in [
            "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=hunter2==;EndpointSuffix=net",
            "Server=db;User Id=me;Pwd={hunter2==}",
            "host=db user=me password='hunter2=='",
            "jdbc:sqlserver://db;password=hunter2==",
            "Authorization: Bearer hunter2==",
            r#"{"store": {"url": "Endpoint=sb://a/;SharedAccessKey=hunter2=="}}"#,
            r#"{"extra": "{\"sessionToken\": \"hunter2==\"}"}"#,
            r#"{"sessionToken": "hunter2==", broken"#,
            "{'sessionToken': 'hunter2=='}",
        ] {
            assert_eq!(embedded(text), ["hunter2=="], "{text}");
        }
        for text in ["image=2,video=0", "{% set x = m | sort(key=name) %}", "hf_token=None", "API_KEY=${API_KEY}"] {
            assert_eq!(embedded(text), [""; 0], "{text}");
        }
    }
}
