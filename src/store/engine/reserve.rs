//! Room that is kept on the disk, in a file, so that tasks can end and be deleted when it is full.

use std::{fs::File, io, path::Path};

use rustix::fs::{FallocateFlags, fallocate, fstatvfs};

const FILE: &str = "reserve";
const BYTES_MAX: u64 = 16 << 20;

/// It is given up in this many slices, and is at most this part of the disk.
const PARTS: u64 = 8;

pub struct Reserve {
    file: File,
    wanted_bytes: u64,
}

/// A file system's size, and what can still be written to it.
pub struct Space {
    pub capacity_bytes: u64,
    pub available_bytes: u64,
}

impl Reserve {
    pub fn open(dir: &Path) -> io::Result<Self> {
        let file = File::options()
            .create(true)
            .truncate(false)
            .write(true)
            .open(dir.join(FILE))?;
        let wanted_bytes = BYTES_MAX.min(space(&file)?.capacity_bytes / PARTS);
        let reserve = Self { file, wanted_bytes };
        reserve.refill(|| 0)?;
        Ok(reserve)
    }

    pub fn space(&self) -> io::Result<Space> {
        space(&self.file)
    }

    /// Takes back what was given up, if the disk has it. Returns whether there is room beyond the reserve, for which
    /// the database's `unused_bytes` count too.
    pub fn refill(&self, unused_bytes: impl FnOnce() -> u64) -> io::Result<bool> {
        let held = self.file.metadata()?.len();
        if held >= self.wanted_bytes {
            return Ok(true);
        }
        let needed = self.wanted_bytes - held + self.wanted_bytes / PARTS;
        let available = self.space()?.available_bytes;
        if available >= needed {
            // Some file systems cannot set room aside. On those it is kept only by refusing new tasks early.
            let _ = fallocate(&self.file, FallocateFlags::empty(), 0, self.wanted_bytes);
        }
        Ok(available + unused_bytes() >= needed)
    }

    /// Gives a slice to the disk, if more than this percentage is held. Returns whether it did.
    pub fn release(&self, kept_percent: u64) -> io::Result<bool> {
        let held = self.file.metadata()?.len();
        if held <= self.wanted_bytes * kept_percent / 100 {
            return Ok(false);
        }
        self.file
            .set_len(held.saturating_sub((self.wanted_bytes / PARTS).max(1)))?;
        // A journalling file system frees the blocks only with its next commit.
        self.file.sync_all().map(|()| true)
    }
}

fn space(file: &File) -> io::Result<Space> {
    let system = fstatvfs(file)?;
    Ok(Space {
        capacity_bytes: system.f_blocks.saturating_mul(system.f_frsize),
        available_bytes: system.f_bavail.saturating_mul(system.f_frsize),
    })
}
