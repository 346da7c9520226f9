//! The real engine behind a relay that misbehaves: `faulty-engine ENGINE NAME protocol …`.
//!
//! The file `target/NAME` holds a fault's name, and the first start that has it. Starts are
//! counted, and their process ids kept, in `target/NAME.starts`.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

/// With the number of this start.
fn fault(note: &str) -> (String, usize) {
    let log = format!("{note}.starts");
    writeln!(
        File::options().create(true).append(true).open(&log).unwrap(),
        "{}",
        std::process::id()
    )
    .unwrap();
    let start = fs::read_to_string(log).unwrap().lines().count();
    let note = fs::read_to_string(note).unwrap_or_default();
    let active = note.split_once(' ').filter(|(_, from)| start >= from.parse().unwrap());
    (active.map_or("", |(name, _)| name).into(), start)
}

fn edit_hello(fault: &str, hello: &mut Value) {
    hello["settings"]["version"] = json!("1.0");
    // A comparator must not be built from the project's own source.
    hello["build"] = json!("1".repeat(64));
    match fault {
        "setting" => hello["settings"]["slots"] = json!("9"),
        "quiet-setting" => hello["settings"]["precision"] = json!("fp8"),
        "upgraded" => hello["settings"]["runtime"] = json!("7.2 at /opt/rocm"),
        "version" => hello["settings"]["version"] = json!("1.1"),
        "eager" | "eager-stepless" => hello["settings"]["graph"] = json!("off"),
        "build" => hello["build"] = json!("0".repeat(64)),
        _ => {}
    }
}

fn edit_replies(fault: &str, start: usize, job: &Value, replies: &mut Vec<Value>) {
    let count = job["requests"].as_array().unwrap().len();
    let of = |index: usize| replies.iter().position(|reply| reply["completion"]["index"] == index);
    let (first, last, done) = (of(0).unwrap(), of(count - 1).unwrap(), replies.len() - 1);
    let [a, b] = [first, last].map(|at| replies[at]["completion"]["output_ids"].clone());
    let answer = &mut replies[last]["completion"];
    match fault {
        "drops" => drop(replies.remove(last)),
        "duplicates" => replies.insert(last, replies[last].clone()),
        "reorders" => {
            answer["output_ids"][0] = a[0].clone();
            replies[first]["completion"]["output_ids"][0] = b[0].clone();
        }
        "short" => drop(answer["output_ids"].as_array_mut().unwrap().pop()),
        "prompt" => answer["prompt_ids"][0] = json!(answer["prompt_ids"][0].as_u64().unwrap() ^ 1),
        "unrepeatable" => answer["output_ids"][3] = json!(start),
        "wrong" => answer["output_ids"][0] = json!(b[0].as_u64().unwrap() ^ 1),
        "markup" => replies[first]["completion"]["text"] = json!("<script>alert(1)</script>"),
        _ if fault.ends_with("stepless") => replies[done]["done"]["steps"] = json!([]),
        "serial-lying" => replies[done]["done"]["steps"][0]["live"] = job["concurrency"].clone(),
        "backwards" => {
            for reply in replies {
                let flip =
                    |index: &mut Value| *index = json!(count as u64 - 1 - index.as_u64().unwrap());
                let body = reply.as_object_mut().unwrap().values_mut().next().unwrap();
                body.get_mut("index").map(flip);
                body.get_mut("indices")
                    .and_then(Value::as_array_mut)
                    .into_iter()
                    .flatten()
                    .for_each(flip);
            }
        }
        _ => {}
    }
}

fn main() {
    let arguments = Vec::from_iter(std::env::args());
    let (fault, start) = fault(&format!("target/{}", arguments[2]));
    if fault == "hungry" {
        drop(std::hint::black_box(vec![1u8; 400_000_000]));
    }
    let mut engine = Command::new(&arguments[1]);
    let mut engine =
        engine.args(&arguments[3..]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(engine.stdout.take().unwrap()).lines();
    let mut replies = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    let mut hello = replies.next().unwrap();
    edit_hello(&fault, &mut hello["hello"]);
    println!("{hello}");
    for (job, line) in std::io::stdin().lines().enumerate() {
        // A leg's first job is a warm-up, and its second is timed.
        let fault = match (&*fault, job) {
            ("wrong-when-cold", 0) | ("wrong-then-hangs", 1) => "wrong",
            ("wrong-then-hangs", 2) => "hangs",
            (fault, _) => fault,
        };
        let asked: Value = serde_json::from_str(&line.unwrap()).unwrap();
        let mut sent = asked.clone();
        match fault {
            "hangs" => loop {
                std::thread::park();
            },
            "dies" => std::process::abort(),
            "leaves-child" => drop(Command::new("setsid").args(["sleep", "600"]).spawn().unwrap()),
            "backwards" => sent["run"]["requests"].as_array_mut().unwrap().reverse(),
            _ if fault.starts_with("serial") => sent["run"]["concurrency"] = json!(1),
            _ => {}
        }
        writeln!(engine.stdin.as_ref().unwrap(), "{sent}").unwrap();
        let mut answer = Vec::new();
        while answer.last().is_none_or(|reply: &Value| reply["done"].is_null()) {
            answer.push(replies.next().unwrap());
        }
        edit_replies(fault, start, &asked["run"], &mut answer);
        for reply in answer {
            std::thread::sleep(Duration::from_millis(if fault == "slow" { 50 } else { 0 }));
            println!("{reply}");
        }
    }
    engine.wait().unwrap();
}
