//! Runs a pass on a thread pool that stays awake, since waking a thread takes as long as a small
//! product does.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, TryLockError};

/// One thread does `work`, and the others take up its parallel tasks until it returns or panics.
pub fn run(pool: &rayon::ThreadPool, work: impl FnMut() + Send) {
    let work = Mutex::new(work);
    let arrived = AtomicUsize::new(0);
    pool.broadcast(|thread| {
        let held = (thread.index() == 0).then(|| work.lock().expect("nothing has held it"));
        // A thread that took a task first could come here within it, and wait on itself.
        arrived.fetch_add(1, Ordering::AcqRel);
        while arrived.load(Ordering::Acquire) < thread.num_threads() {
            std::thread::yield_now();
        }
        if let Some(mut work) = held {
            return work();
        }
        while matches!(work.try_lock(), Err(TryLockError::WouldBlock)) {
            if rayon::yield_now() == Some(rayon::Yield::Idle) {
                std::thread::yield_now();
            }
        }
    });
}

#[cfg(test)]
mod tests {
    use rayon::prelude::*;

    #[test]
    fn short_passes_end_on_any_number_of_threads_and_so_does_one_that_panics() {
        for threads in 1..=4 {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let mut total = 0;
            for _ in 0..2000 {
                super::run(&pool, || total += (0..9).into_par_iter().sum::<u32>());
            }
            assert_eq!(total, 2000 * 36);
            let panics = std::panic::AssertUnwindSafe(|| super::run(&pool, || panic!("staged")));
            assert!(std::panic::catch_unwind(panics).is_err());
        }
    }
}
