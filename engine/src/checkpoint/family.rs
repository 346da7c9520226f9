//! The families of models that this engine runs.

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Family {
    Llama,
    Qwen3,
    #[value(name = "qwen3.5")]
    Qwen35,
}
