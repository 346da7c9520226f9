//! From an empty repository to a receipt and an A/B run, with the real oracle and real servers.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Stdio};
use std::time::Duration;

use proofmark_tests::project::Project;
use proofmark_tests::{Ran, command, root, run};

const PROMPTS: &str = "examples/numpy-engine/prompts.txt";
const GGUF: &str = "target/models/smollm2-gguf/smollm2.gguf";

/// It saves a random Llama, with SmolLM2's tokenizer, as transformers does.
const SAVE_SMALL_MODEL: &str = "
import sys, torch, transformers
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=49152, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, initializer_range=0.2)
transformers.LlamaForCausalLM(config).bfloat16().save_pretrained('model')
transformers.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained('model')
";

/// Only the precise rule sees this fault.
const EPSILON: [&str; 2] = ["self.config[\"rms_norm_eps\"]", "1e-4"];

fn installed(path: &str) -> PathBuf {
    let path = root().join(path);
    assert!(path.exists(), "run .ci/engines first");
    path
}

fn python() -> String {
    installed("target/engines/bin/python").display().to_string()
}

fn new(project: &Project, arguments: &str) -> Ran {
    let prompts = root().join(PROMPTS);
    let (name, rest) = arguments.split_once(' ').unwrap();
    project.proofmark(&format!(
        "new {name} --prompts {} --python {} {rest}",
        prompts.display(),
        python()
    ))
}

fn with_the_example_engine() -> Project {
    let project = Project::empty();
    let engine = std::fs::read(root().join("examples/numpy-engine/engine.py")).unwrap();
    project.write("engine.py", engine);
    project.write(".gitignore", "/model\n");
    let mut save = command(python());
    save.args(["-c", SAVE_SMALL_MODEL]).arg(installed("target/engines/smollm2"));
    run(save.current_dir(project.path("")), "").exits(0);
    project
}

#[test]
fn the_example_engine_gets_an_a_b_run_in_four_commands_and_a_small_fault_locks_it() {
    let project = with_the_example_engine();
    let engine = format!("-- {} engine.py", python());
    project.proofmark(&format!("conform --model model {engine}")).exits(0);
    let switch = "--switch NUMPY_ENGINE_BATCHED_PREFILL=1 --counter batched_prefills";
    new(&project, &format!("numpy --model model {switch} {engine}")).exits(0).says("precise");
    project.commit();
    project.proofmark("gate numpy").exits(0).says("  receipt: ");
    project.proofmark("bench numpy").exits(0).says("GATED").says("NUMPY_ENGINE_BATCHED_PREFILL");
    assert_eq!(project.git(&["status", "--porcelain"]), "");

    project.edit("proofmark/numpy/prompts.toml", "Europe", "Asia");
    project.proofmark("gate numpy").exits(3).says("`proofmark oracle capture proofmark/numpy.md`");
    project.proofmark("oracle capture proofmark/numpy.md").exits(0);
    let others = "family=qwen3,rope-scaling=llama3,rope-scaling=yarn,rope-scaling=tuned-yarn";
    let sweep = format!("sweep --engine numpy --cases 1 --without shards=several,{others}");
    project.proofmark(&sweep).exits(0).says("bound 0.001");

    new(&project, &format!("numpy --model model {engine}")).exits(2).says("exists already");
    project.edit("engine.py", EPSILON[0], EPSILON[1]);
    project.commit();
    project.proofmark("bench numpy").exits(3).says("locked");
    let failed = project.proofmark("gate numpy").exits(1).says("The claim `precise` failed");
    assert!(!failed.stdout.contains("proofmark explain"), "the engine has no taps to explain");
}

#[test]
fn an_engine_in_python_has_mutants_a_red_before_record_and_a_review() {
    const SPEC: &str = "proofmark/numpy.md";
    let project = with_the_example_engine();
    let page = std::fs::read_to_string(root().join("docs/mutants.md")).unwrap();
    let mut examples = page.split("```toml").skip(1).filter_map(|rest| rest.split("```").next());
    project.write("proofmark.toml", examples.next().unwrap().replace("python3", &python()));
    project.edit("proofmark.toml", "catalogue =", "reviews = \"reviews\"\ncatalogue =");
    project.write("mutants/all.toml", examples.next().unwrap());
    let healthy = project.read("engine.py");
    project.edit("engine.py", EPSILON[0], EPSILON[1]);
    new(&project, "numpy --model model --source --kills position-stuck").exits(0);
    let before = project.commit();

    project.write("engine.py", healthy);
    let red =
        format!(r#"red = {{ kind = "regression", reason = "imprecise", before = "{before}" }}"#);
    project.edit(SPEC, "kills =", &format!("{red}\nkills ="));
    project.edit(SPEC, "format = 1", "format = 1\nreview = true");
    project.commit();
    project.proofmark("red numpy").exits(0);
    project.proofmark("mutate numpy --review test-suite").exits(0).says("killed");
    project.commit();
    project.proofmark("gate numpy").exits(0).says("by test-suite").says("  receipt: ");
}

struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Returns llama.cpp's server, once it is ready, and its URL.
fn llama_server(key: &str) -> (Running, String) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut server = command(installed("target/engines/bin/llama-server"));
    server.arg("--model").arg(installed(GGUF)).stderr(Stdio::null());
    server.args(["--port", &port.to_string(), "--api-key", key, "--threads", "1"]);
    let mut server = Running(server.spawn().unwrap());
    let url = format!("http://127.0.0.1:{port}");
    while ureq::get(&format!("{url}/health")).call().is_err() {
        assert!(server.0.try_wait().unwrap().is_none(), "llama-server has ended");
        std::thread::sleep(Duration::from_millis(100));
    }
    (server, url + "/v1")
}

/// The third prompt is followed by a token that ends within a character.
#[test]
fn llama_cpp_is_gated_by_its_url_with_a_key_and_through_its_own_adapter() {
    const SPEC: &str = "proofmark/llama.md";
    const KEY: &str = "a-key-that-must-not-be-stored";
    let (server, url) = llama_server(KEY);
    let project = Project::empty();
    let with_key = |arguments: &str| run(project.verifier(arguments).env("KEY", KEY), "");
    let flags = format!(
        "new llama --prompts {} --python {} --model {} --max-tokens 16 --url {url} --key-variable KEY",
        root().join(PROMPTS).display(),
        python(),
        installed(GGUF).display()
    );
    project.proofmark(&flags).exits(3).says("set KEY to its key");
    assert!(!project.path("proofmark.toml").exists() && !project.path("proofmark").exists());
    with_key(&flags).exits(0);
    project.commit();
    with_key("gate llama").exits(0).says("Unproven of `llama`: its build").says("  receipt: ");
    run(command("grep").args(["--recursive", KEY]).arg(project.path("")), "").exits(1);
    drop(server);
    with_key("gate llama").exits(3).says("no server answers");

    let program = installed("target/engines/bin/llama-server");
    let started = format!("command = [{program:?}]\nversion = \"b1-3c585b3\"");
    project.edit(SPEC, "\"openai\"\nkey_variable = \"KEY\"", "\"llama.cpp\"");
    project.edit(SPEC, &format!("url = \"{url}\""), &started);
    project.proofmark("gate llama").exits(0).says("Unproven of `llama`: its graph mode.");
}
