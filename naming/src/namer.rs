use sha2::{Digest, Sha256};

use crate::error::{Error, ErrorKind, quote};
use crate::name::syntax_fault;
use crate::{Identity, NameRule, SandboxName};

const DEFAULT_PREFIX: &str = "pc";
/// Ten base-32 digits: 50 bits.
const HASH_LEN: usize = 10;
/// Crockford's alphabet, which has no letters that pass for digits.
const HASH_DIGITS: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
/// Run ids are mostly UUIDs, which people know by their first group.
const RUN_LEN: usize = 8;
/// A part cut shorter than this says nothing, so it is left out.
const MIN_PART_LEN: usize = 2;

pub(crate) const SHORTEST_NAME: usize = DEFAULT_PREFIX.len() + 1 + HASH_LEN;

/// Makes one owner's sandbox names for one provider.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Namer {
    owner: String,
    rule: NameRule,
    prefix: String,
}

impl Namer {
    /// A namer with the prefix `pc`. `owner` goes into every hash, so owners who
    /// share a provider do not take each other's names.
    pub fn new(owner: &str, rule: NameRule) -> Self {
        Self { owner: owner.to_owned(), rule, prefix: DEFAULT_PREFIX.to_owned() }
    }

    /// Replaces the prefix, which is never cut.
    ///
    /// # Errors
    /// If `prefix` is not itself a valid name, or leaves less than 11 bytes of
    /// the rule's length for the hash.
    pub fn with_prefix(self, prefix: &str) -> Result<Self, Error> {
        let max_len = self.rule.max_len() - HASH_LEN - 1;
        let too_long = (prefix.len() > max_len).then_some("it leaves no room for the hash");
        let Some(fault) = syntax_fault(prefix).or(too_long) else {
            return Ok(Self { prefix: prefix.to_owned(), ..self });
        };
        let message = format!(
            "{} cannot be a name prefix: {fault}; use 1 to {max_len} lower-case letters, digits \
             and single inner hyphens",
            quote(prefix)
        );
        Err(Error::new(ErrorKind::InvalidPrefix, message))
    }

    /// Gives `<prefix>-<company>-<agent>[-<run>]-<hash>`, cut to fit the rule.
    ///
    /// The same inputs always give the same name. `discriminator` tells apart
    /// sandboxes of one identity: pass a lease id or a reuse key.
    pub fn name(&self, identity: &Identity, discriminator: &str) -> SandboxName {
        let room = self.rule.max_len() - self.prefix.len() - 1 - HASH_LEN;
        let mut parts: Vec<String> = [
            readable(&[&identity.company_name, &identity.company], room),
            readable(&[&identity.agent_name, &identity.agent], room),
            readable(&[&identity.run], RUN_LEN),
        ]
        .into_iter()
        .flatten()
        .collect();
        fit(&mut parts, room);
        parts.insert(0, self.prefix.clone());
        parts.push(self.hash(identity, discriminator));
        SandboxName(parts.join("-"))
    }

    /// Changing this renames every sandbox.
    fn hash(&self, identity: &Identity, discriminator: &str) -> String {
        let mut hasher = Sha256::new_with_prefix("sandlease-name-v1");
        for field in [
            Some(self.owner.as_str()),
            identity.company.as_deref(),
            identity.agent.as_deref(),
            identity.issue.as_deref(),
            identity.run.as_deref(),
            Some(discriminator),
        ] {
            // The length keeps ("a-b", "c") from ("a", "b-c"), and absent from empty.
            hasher.update(field.map_or(u64::MAX, |text| text.len() as u64).to_be_bytes());
            hasher.update(field.unwrap_or_default());
        }
        let digest = hasher.finalize();
        let digit = |byte: &u8| char::from(HASH_DIGITS[usize::from(byte % 32)]);
        digest.iter().take(HASH_LEN).map(digit).collect()
    }
}

/// The first candidate with an ASCII letter or digit in it, as hyphenated words.
fn readable(candidates: &[&Option<String>], max_len: usize) -> Option<String> {
    candidates.iter().filter_map(|text| text.as_deref()).find_map(|text| {
        let words = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|w| !w.is_empty());
        let mut slug: String = words
            .flat_map(|word| word.chars().chain(['-']))
            .map(|c| c.to_ascii_lowercase())
            .take(max_len)
            .collect();
        trim_hyphen(&mut slug);
        (!slug.is_empty()).then_some(slug)
    })
}

/// Shortens `parts` until they fit in `room`, each with a hyphen. The longest
/// gives way first, so a long company name cannot crowd out the agent's.
fn fit(parts: &mut Vec<String>, room: usize) {
    while parts.iter().map(|part| part.len().min(MIN_PART_LEN) + 1).sum::<usize>() > room {
        parts.pop();
    }
    while parts.iter().map(|part| part.len() + 1).sum::<usize>() > room {
        let Some(longest) = parts.iter_mut().max_by_key(|part| part.len()) else { break };
        longest.pop();
        trim_hyphen(longest);
    }
}

fn trim_hyphen(part: &mut String) {
    if part.ends_with('-') {
        part.pop();
    }
}
