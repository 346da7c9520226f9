//! The number formats of buffers.

/// A value as it is stored in a buffer.
pub trait Element: bytemuck::Pod + Send + Sync {
    fn from_f32(value: f32) -> Self;
    fn to_f32(self) -> f32;
}

impl Element for f32 {
    fn from_f32(value: f32) -> Self {
        value
    }

    fn to_f32(self) -> f32 {
        self
    }
}

/// The bits of a BF16.
impl Element for u16 {
    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        // This rounds to the nearest, with ties to even, in a form that vectorises.
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
        (if value.is_nan() { bits >> 16 | 0x40 } else { rounded }) as u16
    }

    #[inline(always)]
    fn to_f32(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }
}

/// The bits of an E4M3, which saturates at 448. Infinity becomes NaN, so that it still shows.
impl Element for u8 {
    #[inline(always)]
    fn from_f32(value: f32) -> Self {
        let magnitude = value.abs().min(448.0);
        let bits = magnitude.to_bits();
        let code = match magnitude < 1.0 / 64.0 {
            true => (magnitude * 512.0).round_ties_even() as u32,
            false => {
                let rounded = bits + 0x7_ffff + (bits >> 20 & 1);
                (rounded >> 20) - (120 << 3)
            }
        };
        if value.is_finite() { (code | value.to_bits() >> 24 & 0x80) as u8 } else { 0x7f }
    }

    #[inline(always)]
    fn to_f32(self) -> f32 {
        let low = u32::from(self & 0x7f);
        let magnitude =
            if low < 8 { (low as f32 / 512.0).to_bits() } else { (low << 20) + (120 << 23) };
        let sign = u32::from(self & 0x80) << 24;
        if low == 0x7f { f32::NAN } else { f32::from_bits(magnitude | sign) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_rounds_to_the_nearest_even_code_and_saturates() {
        assert_eq!(
            [1, 8, 0x38, 0x7e, 0xb8].map(u8::to_f32),
            [1.0 / 512.0, 1.0 / 64.0, 1.0, 448.0, -1.0]
        );
        for code in (0..0x7e).chain(0x80..0xfe_u8) {
            let middle = (code.to_f32() + (code + 1).to_f32()) / 2.0;
            let values = [code.to_f32(), middle * 0.999_999, middle, middle * 1.000_001];
            assert_eq!(values.map(u8::from_f32), [code, code, code + code % 2, code + 1]);
        }
        assert_eq!([1e9, -1e9, f32::INFINITY].map(u8::from_f32), [0x7e, 0xfe, 0x7f]);
        assert!(
            u8::from_f32(f32::NAN).to_f32().is_nan() && crate::backend::POISON.to_f32().is_nan()
        );
    }
}
