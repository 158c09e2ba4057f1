//! Both moments of one span, and their way from and to its bytes.
//!
//! A tensor's state is cut into spans of [`SPAN`] values, which start `stride` bytes apart. A span's bytes are its first
//! moment and then its second.

use tightfit_quant_core::internal::dispatch;
use tightfit_quant_core::internal::simd::{LANES, Line};

use crate::format::{Formats, Moment, SPAN};
use crate::moment::{Codec, Encoding, decode, encode};

/// The decoded moments of a span.
#[repr(align(64))]
pub(crate) struct Moments {
    first: [Line; SPAN / LANES],
    second: [Line; SPAN / LANES],
}

/// The lines of a [`Moments`] that are in use. A tensor's last span may not fill it.
pub(crate) struct MomentLines<'a> {
    pub first: &'a mut [Line],
    pub second: &'a mut [Line],
}

impl Moments {
    pub fn new() -> Self {
        Self { first: [[0.0; LANES]; _], second: [[0.0; LANES]; _] }
    }

    /// The lines that hold `len` values.
    pub fn lines(&mut self, len: usize) -> MomentLines<'_> {
        let count = len.div_ceil(LANES);
        MomentLines { first: &mut self.first[..count], second: &mut self.second[..count] }
    }

    /// Decodes a span of `len` values from the start of `state`.
    pub fn decode(&mut self, formats: Formats, state: &[u8], len: usize) {
        let MomentLines { first, second } = self.lines(len);
        let first_codec = Codec::new(formats, Moment::First);
        let second_codec = Codec::new(formats, Moment::Second);
        let (first_bytes, second_bytes) = state.split_at(first_codec.bytes(len));
        // The first moment is stored relative to the second, so it comes last.
        decode_moment(second_codec, second_bytes, &[], second);
        decode_moment(first_codec, first_bytes, second, first);
    }

    /// Encodes a span of `len` values to the start of `state`. That leaves the moments here changed.
    pub fn encode(
        &mut self,
        formats: Formats,
        first_encoding: Encoding,
        second_encoding: Encoding,
        state: &mut [u8],
        len: usize,
    ) {
        let MomentLines { first, second } = self.lines(len);
        let first_codec = Codec::new(formats, Moment::First);
        let second_codec = Codec::new(formats, Moment::Second);
        let (first_bytes, second_bytes) = state.split_at_mut(first_codec.bytes(len));
        encode_moment(second_codec, second, &[], second_encoding, second_bytes);
        if first_codec.is_relative() {
            // The first moment is relative to the second as that will be read back, with its rounding.
            decode_moment(second_codec, second_bytes, &[], second);
        }
        encode_moment(first_codec, first, second, first_encoding, first_bytes);
    }
}

// The kernels are large and always inlined, so each is dispatched from one place only.
fn decode_moment(codec: Codec, bytes: &[u8], second: &[Line], out: &mut [Line]) {
    dispatch!(decode(codec, bytes, second, out));
}

fn encode_moment(codec: Codec, values: &mut [Line], second: &[Line], encoding: Encoding, bytes: &mut [u8]) {
    dispatch!(encode(codec, values, second, encoding, bytes));
}

/// Whether the short last span of a tensor of `len` values has room to be [widened](Codec::widened), if its format
/// could call for that.
pub(crate) fn can_widen(formats: Formats, len: usize) -> bool {
    let last_len = len % SPAN;
    if !formats.second.double_quant || last_len == 0 {
        return true;
    }
    Codec::new(formats, Moment::Second).widened(last_len).is_some()
}

/// The bytes and the number of values of each span of a tensor of `len` values.
fn spans(state: &[u8], stride: usize, len: usize) -> impl Iterator<Item = (&[u8], usize)> {
    let lengths = (0..len).step_by(SPAN).map(move |start| SPAN.min(len - start));
    state.chunks(stride).zip(lengths)
}

/// Whether a tensor's state decodes to finite moments, of which the second is not negative.
pub(crate) fn has_valid_moments(formats: Formats, state: &[u8], stride: usize, len: usize) -> bool {
    let mut moments = Moments::new();
    spans(state, stride, len).all(|(bytes, len)| {
        moments.decode(formats, bytes, len);
        let MomentLines { first, second } = moments.lines(len);
        first.as_flattened().iter().all(|value| value.is_finite())
            && second.as_flattened().iter().all(|value| (0.0..=f32::MAX).contains(value))
    })
}

/// Whether a tensor's state has a split block or a widened span.
pub(crate) fn has_split(formats: Formats, state: &[u8], stride: usize, len: usize) -> bool {
    let first = Codec::new(formats, Moment::First);
    let second = Codec::new(formats, Moment::Second);
    spans(state, stride, len).any(|(bytes, len)| second.has_split(&bytes[first.bytes(len)..], len))
}
