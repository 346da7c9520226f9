//! F32 arrays that cross JSON bit for bit, NaN included.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Written as base64 of the little-endian bytes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Floats(pub Vec<f32>);

impl Floats {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Serialize for Floats {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes: Vec<u8> = self.0.iter().flat_map(|value| value.to_le_bytes()).collect();
        serializer.serialize_str(&BASE64_STANDARD.encode(bytes))
    }
}

impl<'de> Deserialize<'de> for Floats {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        let bytes = BASE64_STANDARD.decode(text).map_err(D::Error::custom)?;
        match bytes.as_chunks() {
            (words, []) => Ok(Self(words.iter().map(|word| f32::from_le_bytes(*word)).collect())),
            _ => Err(D::Error::custom("the byte count is not a multiple of 4")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_bit_survives_json() {
        let bits = [0x7fc0_1234, 0xff80_0000, 0x8000_0000, 1, 0x3f80_0001];
        let json = serde_json::to_string(&Floats(bits.map(f32::from_bits).to_vec())).unwrap();
        let back: Floats = serde_json::from_str(&json).unwrap();
        assert_eq!(back.0.iter().map(|value| value.to_bits()).collect::<Vec<_>>(), bits);
    }

    #[test]
    fn a_partial_word_is_refused() {
        assert!(serde_json::from_str::<Floats>("\"AAAAAAA=\"").is_err());
    }
}
