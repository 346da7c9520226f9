//! The values of `model_type` that this engine runs, and what each implies in transformers.

use std::sync::LazyLock;

use super::family::Family;

#[derive(Clone, Copy)]
pub struct Architecture {
    pub model_type: &'static str,
    /// As llama.cpp's converter names it. Two architectures that share a name are read as the first.
    pub in_gguf: &'static str,
    pub family: Family,
    /// What a config that is silent means. Without these, heads share out the hidden size, and each
    /// has a KV head.
    pub head_size: Option<usize>,
    pub kv_heads: Option<usize>,
    pub window: Window,
    /// Whether the query, key and value projections have biases.
    pub has_biases: bool,
    pub experts: Option<Experts>,
}

/// What `sliding_window` means.
#[derive(Clone, Copy, PartialEq)]
pub enum Window {
    /// It counts only with `use_sliding_window`.
    Switched,
    /// It counts where it is given, and is this where it is not.
    Given(Option<u64>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Experts {
    /// Some layers may be dense, and `norm_topk_prob` says whether the chosen weights add up to 1.
    Qwen3,
    /// Every layer also has a shared expert, behind a gate.
    Qwen35,
    /// The model also has four scalar multipliers.
    Granite,
}

/// It is built at run time, so that mutants can be woven into it.
pub static ARCHITECTURES: LazyLock<[Architecture; 8]> = LazyLock::new(|| {
    let llama = Architecture {
        model_type: "llama",
        in_gguf: "llama",
        family: Family::Llama,
        head_size: None,
        kv_heads: None,
        window: Window::Given(None),
        has_biases: false,
        experts: None,
    };
    let qwen2 = Architecture {
        model_type: "qwen2",
        in_gguf: "qwen2",
        kv_heads: Some(32),
        window: Window::Switched,
        has_biases: true,
        ..llama
    };
    let qwen3 = Architecture {
        model_type: "qwen3",
        in_gguf: "qwen3",
        family: Family::Qwen3,
        head_size: Some(128),
        kv_heads: Some(32),
        window: Window::Switched,
        ..llama
    };
    let qwen35 = Architecture {
        model_type: "qwen3_5_text",
        in_gguf: "qwen35",
        family: Family::Qwen35,
        head_size: Some(256),
        kv_heads: Some(4),
        ..qwen3
    };

    [
        llama,
        Architecture {
            model_type: "mistral",
            kv_heads: Some(8),
            window: Window::Given(Some(4096)),
            ..llama
        },
        qwen2,
        qwen3,
        qwen35,
        Architecture {
            model_type: "granitemoe",
            in_gguf: "granitemoe",
            experts: Some(Experts::Granite),
            ..llama
        },
        Architecture {
            model_type: "qwen3_moe",
            in_gguf: "qwen3moe",
            head_size: None,
            kv_heads: Some(4),
            experts: Some(Experts::Qwen3),
            ..qwen3
        },
        Architecture {
            model_type: "qwen3_5_moe_text",
            in_gguf: "qwen35moe",
            kv_heads: Some(2),
            experts: Some(Experts::Qwen35),
            ..qwen35
        },
    ]
});

impl Architecture {
    /// Whether llama.cpp's converter puts the two halves of each query and key head in turn.
    pub fn is_interleaved_in_gguf(&self) -> bool {
        self.family == Family::Llama && !self.has_biases
    }
}
