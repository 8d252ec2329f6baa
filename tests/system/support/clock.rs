//! A wall clock that steps, for the processes that load it. The machine's own is left alone.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use super::process::{execute, stdout};

pub const DAY: i64 = 86_400;

pub struct Clock(PathBuf);

impl Clock {
    /// Puts its two files in `dir`.
    pub async fn install(dir: &Path) -> Self {
        let library = dir.join("clock.so").display().to_string();
        let args = [
            "-std=gnu23",
            "-shared",
            "-fPIC",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-x",
            "c",
            "-",
            "-o",
            &library,
        ];
        stdout(&execute("cc", &args, include_str!("clock.c")).await);
        std::fs::write(dir.join("clock-offset"), [0; 8]).unwrap();
        Self(dir.into())
    }

    /// For a process that sees its folder at `dir`.
    pub fn env(dir: &Path) -> [(&'static str, String); 2] {
        [("LD_PRELOAD", "clock.so"), ("CLOCK_OFFSET", "clock-offset")]
            .map(|(name, file)| (name, dir.join(file).display().to_string()))
    }

    pub fn set_offset(&self, seconds: i64) {
        let file = File::options()
            .write(true)
            .open(self.0.join("clock-offset"))
            .unwrap();
        file.write_all_at(&seconds.to_ne_bytes(), 0).unwrap();
    }
}
