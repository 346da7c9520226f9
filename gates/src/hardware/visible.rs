//! The visible-devices variables, as the GPU runtimes read them. No IO.

use proofmark_protocol::Problem;

/// The devices that a variable leaves, in its order. An entry is an index, or the start of a UUID.
/// The first entry that names no device ends the list.
pub fn narrow<T: Clone>(all: Vec<T>, list: Option<String>, uuid: fn(&T) -> &str) -> Vec<T> {
    let Some(list) = list else { return all };
    let named = |entry: &str| match entry.trim().parse::<usize>() {
        Ok(index) => all.get(index).cloned(),
        Err(_) => {
            let starts = |device: &&T| entry.starts_with("GPU-") && uuid(device).starts_with(entry);
            let mut matches = all.iter().filter(starts);
            matches.next().filter(|_| matches.next().is_none()).cloned()
        }
    };
    list.split(',').map_while(named).collect()
}

pub fn choose<T>(visible: Vec<T>, ordinal: u16, vendor: &str) -> Result<T, Problem> {
    let why = match visible.len() {
        0 => format!("no {vendor} GPU is visible: run on a machine, or in a job, that has one"),
        count => format!("there is no device {ordinal} among the {count} visible: pass --device"),
    };
    visible.into_iter().nth(ordinal.into()).ok_or(Problem::absent(why))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_reorders_and_ends_at_its_first_bad_entry() {
        let narrow = |list: Option<&str>| {
            let all = vec!["GPU-aa1", "GPU-aa2", "GPU-b"];
            super::narrow(all, list.map(Into::into), |uuid| uuid).join(" ")
        };
        assert_eq!(narrow(None), "GPU-aa1 GPU-aa2 GPU-b");
        assert_eq!(narrow(Some("2, 0,-1,1")), "GPU-b GPU-aa1");
        assert_eq!(narrow(Some("GPU-aa2,GPU-aa,0")), "GPU-aa2");
        assert_eq!([narrow(Some("")), narrow(Some("7")), narrow(Some("MIG-1"))], [""; 3]);
    }
}
