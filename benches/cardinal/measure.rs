//! Reading a process's costs, and printing figures as Markdown tables.

use std::{fs, time::Instant};

/// The CPU time of all of a process's threads, user and system.
pub fn cpu_ms(pid: u32) -> f64 {
    let nanoseconds = |thread: fs::DirEntry| {
        let stat = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        stat.split(' ').next()?.parse::<f64>().ok()
    };
    fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().filter_map(nanoseconds).sum::<f64>() / 1e6
}

/// The sum of some lines of the kernel's memory summary.
pub fn memory_mib(pid: u32, fields: &[&str]) -> f64 {
    let summary = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let kib = |line: &str| {
        let (name, value) = line.split_once(':')?;
        value.trim().trim_end_matches(" kB").parse::<f64>().ok().filter(|_| fields.contains(&name))
    };
    summary.lines().filter_map(kib).sum::<f64>() / 1024.0
}

pub fn ms_since(start: Instant) -> f64 {
    start.elapsed().as_secs_f64() * 1000.0
}

pub fn percentile(samples: &[f64], share: f64) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[((sorted.len() - 1) as f64 * share).round() as usize]
}

pub fn figure(value: f64) -> String {
    let decimals = if value >= 100.0 {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}

/// The median, then the lowest and highest.
pub fn spread(samples: &[f64]) -> String {
    let [median, low, high] = [0.5, 0.0, 1.0].map(|share| figure(percentile(samples, share)));
    format!("{median} ({low}–{high})")
}

pub fn table(columns: &[&str]) {
    println!("\n| {} |\n{}|", columns.join(" | "), "|---".repeat(columns.len()));
}

pub fn row(name: &str, samples: &[f64]) {
    println!("| {name} | {} |", spread(samples));
}
