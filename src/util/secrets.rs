//! Redacts the secrets in a `--command` from everything that is printed or saved.

use std::sync::LazyLock;

use fancy_regex::{Captures, Regex};

const HIDDEN: &str = "(hidden)";

/// Group 1 is a secret-looking variable or flag name, `Bearer`, or the user part of a URL. Group 2 is the secret.
static SECRET: LazyLock<Regex> = LazyLock::new(|| {
    let name = r"[\w-]*(?:key|token|secret|passw(?:or)?d|credentials?|auth)(?![a-z])[\w-]*";
    let value = r#"'[^']*'|"[^"]*"|[^\s'"@]+(?=@[\w.-]+(?:[:/]|$))|[^\s'"]+"#;
    Regex::new(&format!(r"(?i)((?<![\w-]){name}=|(?<![\w-])--{name}\s+|Bearer\s+|://[^\s:/@]+:(?=[^\s/@]+@))({value})"))
        .expect("the pattern is valid")
});

/// A reference such as `$KEY` or `--token-file PATH` is not a secret, and leaving it in keeps a suggested command usable.
fn value_of<'a>(found: &Captures<'a, str>) -> Option<&'a str> {
    let name = found[1].trim_end_matches(['=', ' ']).to_lowercase().replace('_', "-");
    let is_harmless =
        ["-file", "-path", "-env", "pad-token", "bos-token", "eos-token"].iter().any(|end| name.ends_with(end));
    Some(found.get(2).filter(|_| !is_harmless)?.as_str().trim_matches(['\'', '"']))
        .filter(|value| !value.is_empty() && !value.starts_with('$'))
}

pub fn without_secrets(command: &str) -> String {
    let hide =
        |found: &Captures<str>| value_of(found).map_or(found[0].to_owned(), |_| format!("{}{HIDDEN}", &found[1]));
    SECRET.try_replacen(command, 0, hide).map_or(HIDDEN.into(), String::from)
}

/// Removes the secrets of `command` from `text`, since a shell error or a traceback may repeat them.
pub fn scrub(text: &str, command: &str) -> String {
    let secrets = SECRET.captures_iter(command).flatten().filter_map(|found| value_of(&found));
    secrets.fold(text.to_owned(), |text, secret| text.replace(secret, HIDDEN))
}

#[cfg(test)]
mod tests {
    use super::without_secrets;

    #[test]
    fn secrets_are_hidden_and_settings_are_kept() {
        for (command, shown) in [
            ("API_KEY=abc HF_TOKEN='a b' run", "API_KEY=(hidden) HF_TOKEN=(hidden) run"),
            ("run --api-key abc --password=abc", "run --api-key (hidden) --password=(hidden)"),
            (
                "run 'Bearer abc' https://me:abc@example.com/v1",
                "run 'Bearer (hidden)' https://me:(hidden)@example.com/v1",
            ),
        ] {
            assert_eq!(without_secrets(command), shown);
        }
        let kept = "CUDA_VISIBLE_DEVICES=0 KEY=$KEY run --tokenizer t.json --max-tokens 5 http://localhost:80/a";
        assert_eq!(without_secrets(kept), kept);
    }
}
