//! The start of a GGUF file: its metadata, and where each tensor lies.

use serde_json::Value;

use super::Metadata;

/// The largest vocabularies take about a million values, and the largest models 2,000 tensors.
const MOST_VALUES: usize = 1 << 23;
const MOST_TENSORS: usize = 1 << 16;
const MOST_DIMENSIONS: u32 = 4;
const USUAL_ALIGNMENT: u64 = 32;
pub const CUT_OFF: &str = "the file is cut off; download it again";

type Result<T> = std::result::Result<T, String>;

pub struct Header {
    pub metadata: Metadata,
    pub tensors: Vec<Listed>,
}

pub struct Listed {
    pub name: String,
    /// The outermost dimension is first. The file has them the other way round.
    pub shape: Vec<usize>,
    pub kind: u32,
    /// This counts bytes from the start of the file.
    pub start: usize,
}

struct Reader<'a> {
    rest: &'a [u8],
    values_left: usize,
}

impl Header {
    pub fn read(file: &[u8]) -> Result<Self> {
        let rest = file
            .strip_prefix(b"GGUF")
            .ok_or("not a GGUF file; for safetensors, give their folder")?;
        let mut reader = Reader { rest, values_left: MOST_VALUES };
        let version = reader.word()?;
        if !(2..=3).contains(&version) {
            return Err(format!(
                "its GGUF version is {version}, and this engine reads 2 and 3, little-endian"
            ));
        }
        let tensors = reader.size()?;
        let pairs = reader.size()?;
        if tensors > MOST_TENSORS {
            return Err(format!("it lists {tensors} tensors, and the limit is {MOST_TENSORS}"));
        }
        let mut metadata = Metadata::new();
        for _ in 0..reader.allow(pairs)? {
            let key = reader.text()?;
            let kind = reader.word()?;
            let value = reader.value(kind).map_err(|why| format!("`{key}`: {why}"))?;
            metadata.insert(key, value);
        }
        let mut tensors = (0..tensors).map(|_| reader.listed()).collect::<Result<Vec<_>>>()?;
        let alignment =
            metadata.get("general.alignment").map_or(Some(USUAL_ALIGNMENT), Value::as_u64);
        let data = alignment
            .and_then(|it| (file.len() - reader.rest.len()).checked_next_multiple_of(it as usize));
        let data = data.ok_or("`general.alignment` must be a positive number")?;
        tensors.iter_mut().for_each(|tensor| tensor.start = tensor.start.saturating_add(data));
        Ok(Self { metadata, tensors })
    }
}

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Result<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk().ok_or(CUT_OFF)?;
        self.rest = rest;
        Ok(*bytes)
    }

    fn word(&mut self) -> Result<u32> {
        self.take().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        self.take().map(|bytes| usize::try_from(u64::from_le_bytes(bytes)).unwrap_or(usize::MAX))
    }

    fn allow(&mut self, values: usize) -> Result<usize> {
        let left = self.values_left.checked_sub(values);
        self.values_left = left.ok_or(format!("the metadata has over {MOST_VALUES} values"))?;
        Ok(values)
    }

    fn text(&mut self) -> Result<String> {
        let length = self.size()?;
        Ok(String::from_utf8_lossy(self.rest.split_off(..length).ok_or(CUT_OFF)?).into())
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        if kind != 9 {
            return self.scalar(kind);
        }
        let kind = self.word()?;
        let count = self.size()?;
        (0..self.allow(count)?).map(|_| self.scalar(kind)).collect()
    }

    fn scalar(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.take()?).into(),
            1 => i8::from_le_bytes(self.take()?).into(),
            2 => u16::from_le_bytes(self.take()?).into(),
            3 => i16::from_le_bytes(self.take()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.take()?).into(),
            6 => f32::from_le_bytes(self.take()?).into(),
            7 => (self.take()? != [0]).into(),
            8 => self.text()?.into(),
            10 => self.size()?.into(),
            11 => i64::from_le_bytes(self.take()?).into(),
            12 => f64::from_le_bytes(self.take()?).into(),
            _ => return Err(format!("a value has type {kind}, which is not a number or a text")),
        })
    }

    fn listed(&mut self) -> Result<Listed> {
        let name = self.text()?;
        let dimensions = self.word()?;
        if dimensions > MOST_DIMENSIONS {
            return Err(format!("the tensor `{name}` has {dimensions} dimensions"));
        }
        let mut shape = (0..dimensions).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok(Listed { name, shape, kind: self.word()?, start: self.size()? })
    }
}
