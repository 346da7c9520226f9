use super::*;
use crate::evidence::trace::Stage;
use crate::system::files::write;

/// A capture, a prefill, and two replays, of which the second allocates.
const CALLS: &str = r#""Domain","Function","Correlation_Id","Start_Timestamp","End_Timestamp"
"HIP","hipStreamBeginCapture",1,1000,1001
"HIP","hipModuleLaunchKernel",2,1002,1003
"HIP","hipStreamEndCapture",3,1004,1005
"HIP","hipModuleLaunchKernel",4,1010,1011
"HIP","hipModuleLaunchKernel",5,1012,1013
"HIP","hipStreamSynchronize",6,1014,1200
"HIP","hipGraphLaunch",7,1210,1211
"HIP","hipStreamSynchronize",8,1212,1300
"HIP","hipGraphLaunch",9,1310,1311
"HIP","hipMalloc",10,1312,1313
"HIP","hipMemcpy",11,1314,1400
"#;
const KERNELS: &str = r#""Kind","Dispatch_Id","Kernel_Name","Correlation_Id","Start_Timestamp","End_Timestamp"
"K",1,"void gemm<a, b>(float*)",4,1020,1120
"K",2,"attend_prefill",5,1120,1160
"K",3,"linear",7,1220,1250
"K",4,"mystery",7,1250,1255
"K",5,"linear",9,1320,1350
"K",6,"mystery",9,1350,1355
"#;

fn analyse(kernels: &[u8], calls: &str, window: Option<WindowNs>) -> anyhow::Result<Analysis> {
    let folder = tempfile::tempdir().unwrap();
    write(&folder.path().join("host/7_kernel_trace.csv"), kernels).unwrap();
    write(&folder.path().join("host/7_hip_api_trace.csv"), calls.as_bytes()).unwrap();
    Ok(Trace::read(folder.path())?.analyse(window.as_ref()))
}

fn attribution(kernels: &str) -> serde_json::Value {
    let analysis = analyse(kernels.as_bytes(), CALLS, Some(1000..=1400)).unwrap();
    serde_json::to_value(analysis.attribution.unwrap()).unwrap()
}

#[test]
fn time_is_attributed_by_family_and_stage_and_each_step_lists_its_host_calls() {
    use serde_json::json;
    let found = attribution(KERNELS);
    let stages = &found["stages"];
    assert_eq!(stages["prefill"]["family_ns"], json!({"matrix product": 100, "attention": 40}));
    assert_eq!(stages["decode"]["family_ns"], json!({"matrix product": 60, "other": 10}));
    assert_eq!(found["steps"], json!([0, 1, 2]));
    let last = json!({"stage": "decode", "allocations": {"hipMalloc": 1}, "synchronisations": {"hipMemcpy": 1}});
    assert_eq!(found["patterns"][2], last);
}

#[test]
fn the_way_a_file_was_saved_changes_nothing() {
    let reordered = KERNELS.lines().map(|line| line.split_once(',').unwrap());
    let reordered = String::from_iter(reordered.map(|(first, rest)| format!("{rest},{first}\n")));
    let saved = format!("\u{feff}{}", KERNELS.trim().replace('\n', "\r\n\r\n"));
    for kernels in [reordered, saved, KERNELS.replace("Kernel_Name", "KERNEL_NAME")] {
        assert_eq!(attribution(&kernels), attribution(KERNELS));
    }
}

#[test]
fn swapped_timestamps_and_bad_bytes_are_reported_and_not_fatal() {
    let swapped = KERNELS.replace("1220,1250", "1250,1220").replace("gemm", "gemm\0");
    let bytes = Vec::from_iter(swapped.bytes().map(|byte| if byte == 0 { 0xff } else { byte }));
    let analysis = analyse(&bytes, CALLS, Some(1000..=1400)).unwrap();
    let warnings = analysis.warnings.join("\n");
    assert!(warnings.contains("1 rows whose timestamps") && warnings.contains("gemm\u{fffd}"));
    assert_eq!(
        analysis.attribution.unwrap().stages[&Stage::Decode].family_ns["matrix product"],
        60
    );
}

#[test]
fn an_incomplete_trace_gives_no_attribution() {
    let rows = |text: &str, count| Vec::from_iter(text.lines().take(count)).join("\n") + "\n";
    let whole = || CALLS.to_owned();
    for (kernels, calls, end, why) in [
        (rows(KERNELS, 1), whole(), 1400, "no kernel rows"),
        (String::new(), whole(), 1400, "no kernel rows"),
        (KERNELS.into(), rows(CALLS, 1), 1400, "no HIP API rows"),
        (rows(KERNELS, 5), whole(), 1400, "1 graph launches join to no kernel"),
        (rows(KERNELS, 6), whole(), 1400, "only the first of its kernels"),
        (
            KERNELS.replace("\"K\",4,\"mystery\",7,1250,1255\n", ""),
            whole(),
            1400,
            "dispatch 3 to 5",
        ),
        (KERNELS[..KERNELS.len() - 2].into(), whole(), 1400, "cut off in its last row"),
        (KERNELS[..KERNELS.len() - 18].into(), whole(), 1400, "csv:7 is cut off"),
        (KERNELS.into(), rows(CALLS, 9), 1400, "2 kernels do not join"),
        (KERNELS.into(), whole(), 1500, "does not cover the window"),
    ] {
        let gaps = analyse(kernels.as_bytes(), &calls, Some(1000..=end)).unwrap().attribution;
        assert!(gaps.as_ref().is_err_and(|gaps| gaps.join("\n").contains(why)), "{why}: {gaps:?}");
    }
}

#[test]
fn a_missing_column_is_named() {
    let error = analyse(KERNELS.replace(',', ";").as_bytes(), CALLS, None).unwrap_err();
    assert!(format!("{error:#}").contains("needs one column `kernel_name`"), "{error:#}");
}

#[test]
fn a_kernel_that_joins_twice_does_not_make_up_for_one_that_joins_nothing() {
    let calls = CALLS.replace("\"hipModuleLaunchKernel\",5", "\"hipModuleLaunchKernel\",4");
    let gaps =
        analyse(KERNELS.as_bytes(), &calls, None).unwrap().attribution.map(drop).unwrap_err();
    assert_eq!(gaps, ["two calls have the correlation id 4"]);
}

#[test]
fn a_row_without_an_end_is_refused_and_not_taken_for_the_end_of_the_file() {
    for filler in ["x", "\n"] {
        let kernels = KERNELS.replace("\"K\",6", &(filler.repeat(2 << 20) + "\"K\",6"));
        let read = analyse(kernels.as_bytes(), CALLS, None).map(drop);
        assert!(format!("{:#}", read.unwrap_err()).contains("over the limit of 1 MiB"));
    }
}

fn analyse_files(files: &[(&str, &str)], window: WindowNs) -> Analysis {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        write(&folder.path().join(name), text.as_bytes()).unwrap();
    }
    Trace::read(folder.path()).unwrap().analyse(Some(&window))
}

#[test]
fn kernels_alone_give_totals_and_say_what_they_cannot_show() {
    let analysis = analyse_files(&[("7_kernel_trace.csv", KERNELS)], 1100..=1355);
    assert!(analysis.warnings[0].contains("cannot show steps"));
    let found = analysis.attribution.unwrap();
    assert_eq!((found.unit(), found.steps.len(), found.stages.len()), ("us in all", 0, 1));
    let totals = serde_json::json!({"attention": 40, "matrix product": 60, "other": 10});
    assert_eq!(serde_json::json!(found.stages[&Stage::Unknown].family_ns), totals);
}

#[test]
fn kernels_alone_must_be_whole_too() {
    let lost = KERNELS.replace("\"K\",4,\"mystery\",7,1250,1255\n", "");
    let unnumbered = KERNELS.replace("Dispatch_Id", "Other");
    let file = "7_kernel_trace.csv";
    for (files, end, why) in [
        (&[(file, &*lost)][..], 1355, "dispatch 3 to 5"),
        (&[(file, &*unnumbered)], 1355, "a lost kernel would not show"),
        (&[(file, KERNELS)], 1400, "the kernels span 1020..1355"),
        (&[(file, KERNELS), ("out_kernel_trace.csv", KERNELS)], 1355, "the same kernels"),
    ] {
        let gaps = analyse_files(files, 1100..=end).attribution.unwrap_err();
        assert!(gaps.join("\n").contains(why), "{why}: {gaps:?}");
    }
}

#[test]
fn converted_files_may_hold_several_processes_and_regions_that_are_not_hip_calls() {
    let two_processes = |text: &str| {
        let (header, rows) = text.split_once('\n').unwrap();
        let of = |guid| rows.lines().map(move |row| format!("{guid},{row}\n"));
        let later = of("b").map(|row| row.replace(",1020,", ",1021,"));
        format!("Guid,{header}\n{}", String::from_iter(of("a").chain(later)))
    };
    let regions = two_processes(CALLS) + "a,MARKER_CORE_RANGE_API,step,7,1209,1301\n";
    let files =
        [("out_kernel_trace.csv", &*two_processes(KERNELS)), ("out_regions_trace.csv", &regions)];
    let found = analyse_files(&files, 1000..=1400).attribution.unwrap();
    assert_eq!(found.stages[&Stage::Decode].steps, 4);
    assert_eq!(found.stages[&Stage::Prefill].family_ns["matrix product"], 199);
}

/// Makes a database with the views of rocpd, in which `correlation_id` joins nothing.
const DATABASE: &str = r#"
import csv, sqlite3, sys
path, kernels, calls = sys.argv[1:]
with sqlite3.connect(path) as db:
    for view, first, text in ("kernels", "kind, dispatch_id", kernels), ("regions", "category", calls):
        db.execute(f"CREATE TABLE t_{view} ({first}, name, stack_id INT, start INT, end INT)")
        db.execute(f"CREATE VIEW {view} AS SELECT 'g' AS guid, 0 AS correlation_id, * FROM t_{view}")
        for row in list(csv.reader(text.splitlines()))[1:]:
            db.execute(f"INSERT INTO t_{view} VALUES ({','.join('?' * len(row))})", row)
"#;

#[test]
fn a_database_gives_what_its_csv_files_give() {
    let folder = tempfile::tempdir().unwrap();
    let make = |name: &str, calls| {
        let path = folder.path().join(name);
        let mut python = std::process::Command::new("python3");
        assert!(
            python
                .args(["-c", DATABASE])
                .arg(&path)
                .args([KERNELS, calls])
                .status()
                .unwrap()
                .success()
        );
        path
    };
    let whole = make("7 #1_results.db", CALLS);
    for path in [folder.path(), &whole] {
        let found = Trace::read(path).unwrap().analyse(Some(&(1000..=1400))).attribution;
        assert_eq!(serde_json::json!(found.unwrap()), attribution(KERNELS));
    }
    let alone = Trace::read(&make("8_results.db", "")).unwrap().analyse(None);
    assert!(alone.attribution.unwrap().kernels_only);

    write(&whole, &std::fs::read(&whole).unwrap()[..5000]).unwrap();
    let error = Trace::read(&whole).err().unwrap().to_string();
    assert!(error.contains("cannot be read as a database of rocprofv3"), "{error}");
}
