//! Finding a table's words in a header's name.

/// What a header tells of the caller. It can be both a credential and a selector, as `X-Tenant-User` is.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Role {
    pub(super) is_credential: bool,
    pub(super) is_selector: bool,
    /// It changes between attempts, so even a value that looks like a credential does not count.
    pub(super) is_volatile: bool,
    /// Whether the name has any of the table's words.
    pub(super) has_word: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Meaning {
    /// The header changes between attempts, whatever else its name says: `X-CSRF-Token`.
    Volatile,
    /// It does if this is the name's last known word: `X-Auth-Timestamp`, but not `X-Signature-User`.
    VolatileEnding,
    /// A volatile ending that describes the client's network.
    Network,
    /// Listed only so that a shorter word is not found in it, as `org` would be in `forge`.
    Nothing,
    /// A selector, unless it is the owner of a network: `X-GeoIP-Org`.
    Organization,
    Selector,
    Credential,
}

type Rows = &'static [(Meaning, &'static [&'static str])];

pub(super) struct Table {
    /// In the order of their rows.
    words: [(Meaning, &'static str); MAX_WORDS],
    /// For each byte, the words that have it as their first letter, and as their second. A word's bit is its
    /// place in the table. Every header of every request is read, and this rules out most places in two loads.
    candidates: [[Bits; 256]; 2],
}

const MAX_WORDS: usize = 192;

/// A set of words.
type Bits = [u64; 3];

impl Table {
    pub(super) const fn new(rows: Rows) -> Self {
        let mut candidates = [[[0; 3]; 256]; 2];
        let mut all_words = [(Meaning::Nothing, ""); MAX_WORDS];
        let mut place = 0;
        let mut row = 0;
        while row < rows.len() {
            let mut words = rows[row].1;
            while let [word, rest @ ..] = words {
                all_words[place] = (rows[row].0, *word);
                let letters = word.as_bytes().trim_ascii_start();
                let bit = 1 << (place % 64);
                candidates[0][letters[0] as usize][place / 64] |= bit;
                candidates[1][letters[1] as usize][place / 64] |= bit;
                if letters[1] == b'-' {
                    candidates[1][b'_' as usize][place / 64] |= bit;
                    candidates[1][letters[2] as usize][place / 64] |= bit;
                }
                words = rest;
                place += 1;
            }
            row += 1;
        }
        Self { words: all_words, candidates }
    }

    #[cfg(test)]
    pub(super) fn words(&self) -> impl Iterator<Item = &'static str> {
        self.words.iter().map(|(_, word)| *word).filter(|word| !word.is_empty())
    }

    pub(super) fn search(&self, name: &str) -> Role {
        let name = name.as_bytes();
        let mut role = Role::default();
        let mut last_meaning = None;
        let mut at = 0;
        let mut end_of_last_word = 0;
        while at + 1 < name.len() {
            let starts_a_word = || at == end_of_last_word || is_separator(name[at - 1]);
            let Some((meaning, len)) = self.first_match(&name[at..], starts_a_word) else {
                at += 1;
                continue;
            };
            let volatile = Role { is_volatile: true, has_word: true, ..Role::default() };
            role = match meaning {
                Meaning::Volatile => return volatile,
                Meaning::VolatileEnding | Meaning::Network => volatile,
                Meaning::Organization if last_meaning == Some(Meaning::Network) => volatile,
                Meaning::Nothing => Role { has_word: true, ..role },
                Meaning::Organization | Meaning::Selector => {
                    Role { is_selector: true, is_volatile: false, has_word: true, ..role }
                }
                Meaning::Credential => Role { is_credential: true, is_volatile: false, has_word: true, ..role },
            };
            last_meaning = Some(meaning);
            at += len;
            end_of_last_word = at;
        }
        role
    }

    /// The meaning and the length of the first word that `text` starts with. `text` has at least two bytes.
    fn first_match(&self, text: &[u8], starts_a_word: impl Fn() -> bool) -> Option<(Meaning, usize)> {
        let [by_first, by_second] = [0, 1].map(|at| &self.candidates[at][usize::from(text[at])]);
        let all_candidates = [0, 1, 2].map(|part| by_first[part] & by_second[part]);
        if all_candidates == [0; 3] {
            return None;
        }
        for (part, mut candidates) in all_candidates.into_iter().enumerate() {
            while candidates != 0 {
                let (meaning, word) = self.words[part * 64 + candidates.trailing_zeros() as usize];
                if let Some(rest) = strip_word(text, if starts_a_word() { word.trim_ascii_start() } else { word }) {
                    return Some((meaning, text.len() - rest.len()));
                }
                candidates &= candidates - 1;
            }
        }
        None
    }
}

fn strip_word<'a>(text: &'a [u8], word: &str) -> Option<&'a [u8]> {
    word.bytes().try_fold(text, |text, letter| match (letter, text) {
        (b'-', [next, rest @ ..]) if is_separator(*next) => Some(rest),
        (b'-', _) => Some(text),
        (b' ', _) => text.first().is_none_or(|next| is_separator(*next)).then_some(text),
        (b'$', _) => text.is_empty().then_some(text),
        _ => text.strip_prefix(&[letter]),
    })
}

fn is_separator(byte: u8) -> bool {
    !byte.is_ascii_lowercase()
}
