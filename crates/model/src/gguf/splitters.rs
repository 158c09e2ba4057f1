//! The ways in which llama.cpp splits text into words, before it merges their bytes into tokens.

/// The step of the tokenizers library that has GPT-2's pattern built in.
pub(super) const GPT2_WORDS: &str = "ByteLevel";
/// Its step that makes a word of each digit.
pub(super) const DIGITS: &str = "Digits";
const LLAMA_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const GPT4O_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const TEKKEN_WORDS: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// How Qwen's tokenizers split text into words.
pub const QWEN_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// The same from Qwen3.5 on, where a combining mark stays with its letter.
pub const QWEN3_5_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// One way to split.
#[derive(Clone, Copy, Debug)]
pub struct Splitter {
    /// llama.cpp's names for it. An export takes the first.
    pub names: &'static [&'static str],
    /// The pre-tokenizers of the tokenizers library that do the same, each by its type or its regular expression.
    pub steps: &'static [&'static str],
    /// Whether a word that is a token is taken whole, whatever the merges would make of it.
    pub ignores_merges: bool,
}

const fn splitter(names: &'static [&'static str], steps: &'static [&'static str], ignores_merges: bool) -> Splitter {
    Splitter { names, steps, ignores_merges }
}

/// Every way that tightfit knows.
pub const SPLITTERS: &[Splitter] = &[
    splitter(&["gpt-2", "phi-2", "mpt", "olmo"], &[GPT2_WORDS], false),
    splitter(&["smollm", "starcoder", "refact"], &[DIGITS, GPT2_WORDS], false),
    splitter(&["llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral", "lfm2"], &[LLAMA_WORDS], true),
    splitter(&["dbrx", "smaug-bpe"], &[LLAMA_WORDS], false),
    splitter(&["qwen2", "deepseek-r1-qwen"], &[QWEN_WORDS], false),
    splitter(&["qwen35"], &[QWEN3_5_WORDS], false),
    splitter(&["gpt-4o"], &[GPT4O_WORDS], false),
    splitter(&["tekken"], &[TEKKEN_WORDS], true),
];
