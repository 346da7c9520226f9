//! A draw: the choices of a case, and the seed that turns them into values.

use proofmark_protocol::Dice;

use super::choices::{Choice, Choices, SERVED};

#[derive(Clone, Debug, PartialEq)]
pub struct Draw {
    pub choices: Choices,
    pub seed: u64,
    pub scale: Scale,
}

/// How far into each class of sizes a draw goes.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Scale {
    Smallest,
    /// The smaller half of the class.
    Modest,
    Full,
}

impl Draw {
    pub fn dice(&self, label: &str) -> Dice {
        Dice::new(self.seed, label)
    }

    pub fn level(&self, axis: &str) -> &'static str {
        self.choices.level(axis)
    }

    pub fn has(&self, choice: Choice) -> bool {
        self.choices.has(choice)
    }

    pub fn is_served(&self) -> bool {
        SERVED.iter().any(|choice| self.has(*choice))
    }

    /// Picks one of the sizes, which are listed from the cheapest up.
    pub fn size(&self, label: &str, sizes: &[usize]) -> usize {
        let reach = match self.scale {
            Scale::Smallest => 1,
            Scale::Modest => sizes.len().div_ceil(2),
            Scale::Full => sizes.len(),
        };
        self.dice(label).pick(&sizes[..reach])
    }
}
