//! Writing text into a command that a user can paste.

use std::ffi::OsStr;

/// Whether a terminal would act on the character instead of showing it.
pub fn drives_terminal(letter: char) -> bool {
    letter.is_control() && !matches!(letter, '\n' | '\t')
}

/// Text as one word of a command that can be pasted into a shell.
pub fn shell_word(text: impl AsRef<OsStr>) -> String {
    let quote = |text: &str| shlex::try_quote(text).expect("NUL is a control character").into_owned();
    let text = text.as_ref().to_string_lossy();
    let mut word = String::new();
    let mut rest = text.as_ref();
    // A control character would not be printed as it is, so the shell has to make it.
    while let Some((at, letter)) = rest.char_indices().find(|&(_, letter)| drives_terminal(letter)) {
        let octal: String = letter.to_string().bytes().map(|byte| format!("\\{byte:03o}")).collect();
        word += &format!("{}\"$(printf '{octal}')\"", quote(&rest[..at]));
        rest = &rest[at + letter.len_utf8()..];
    }
    word + &quote(rest)
}
