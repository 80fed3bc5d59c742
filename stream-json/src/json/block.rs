//! Looks at text 64 bytes at a time. A mask has a bit for each byte, the first byte lowest.
//!
//! Everything here is inlined into a `dispatch!`, which compiles it for each kind of CPU. An array's
//! `map` may not be, and under LTO one such call costs a fifth of the speed.

use fearless_simd::prelude::*;
use fearless_simd::u8x64;

pub(super) const LEN: usize = 64;

/// Some text, and where the strings in it are.
#[derive(Clone, Copy)]
pub(super) struct Block<S: Simd> {
    bytes: u8x64<S>,
    /// The bytes that a backslash escapes.
    pub(super) escaped: u64,
    /// The quotes that are not escaped.
    pub(super) quotes: u64,
    /// The bytes from each opening quote up to, but without, its closing one.
    pub(super) inside: u64,
}

impl<S: Simd> Block<S> {
    #[inline(always)]
    pub(super) fn equal(self, byte: u8) -> u64 {
        self.bytes.simd_eq(byte).to_bitmask()
    }

    #[inline(always)]
    pub(super) fn below(self, byte: u8) -> u64 {
        self.bytes.simd_lt(byte).to_bitmask()
    }

    /// The opening and the closing brackets outside strings. Square and curly differ in one bit.
    #[inline(always)]
    pub(super) fn brackets(self) -> [u64; 2] {
        let curled = Self { bytes: self.bytes | 0x20, ..self };
        [curled.equal(b'{') & !self.inside, curled.equal(b'}') & !self.inside]
    }
}

/// The positions in a mask, in order.
#[inline(always)]
pub(super) fn positions(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let at = (mask != 0).then_some(mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(at)
    })
}

/// Follows strings from block to block.
#[derive(Debug, Default)]
pub(super) struct Strings {
    /// All ones if the next block starts within a string.
    open: u64,
    /// One if its first byte is escaped.
    escape: u64,
}

impl Strings {
    /// The block that `text` starts with. Spaces fill it up if the text ends.
    #[inline(always)]
    pub(super) fn read<S: Simd>(&mut self, simd: S, text: &[u8]) -> Block<S> {
        const ODD: u64 = 0xaaaa_aaaa_aaaa_aaaa;
        let bytes = match text.first_chunk() {
            Some(bytes) => u8x64::load_array_ref(simd, bytes),
            None => u8x64::load_array(simd, padded(text)),
        };
        let (backslashes, mut escaped) = (bytes.simd_eq(b'\\').to_bitmask(), 0);
        if backslashes | self.escape != 0 {
            // As in simdjson: the subtraction marks every other byte of a run, from its first on,
            // and the byte after a run of odd length.
            let runs = backslashes & !self.escape;
            let marked = (runs << 1 | ODD).wrapping_sub(runs) ^ ODD;
            escaped = marked ^ (backslashes | self.escape);
            self.escape = (marked & backslashes) >> (text.len().clamp(1, LEN) - 1) & 1;
        }
        let quotes = bytes.simd_eq(b'"').to_bitmask() & !escaped;
        let inside =
            [1, 2, 4, 8, 16, 32].iter().fold(quotes, |odd, by| odd ^ odd << by) ^ self.open;
        self.open = (inside >> 63).wrapping_neg();
        Block { bytes, escaped, quotes, inside }
    }
}

#[cold]
fn padded(text: &[u8]) -> [u8; LEN] {
    let mut bytes = [b' '; LEN];
    bytes[..text.len()].copy_from_slice(text);
    bytes
}
