//! Keeps the process within its memory limit. New work is refused first, and then large replies are
//! cut off, so that the kernel never has to kill it with everything that it runs.

use std::{
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use cap::Cap;
use mimalloc::MiMalloc;

/// glibc's keeps what each thread has freed, so the process would hold twice what is counted.
#[global_allocator]
static ALLOCATOR: Cap<MiMalloc> = Cap::new(MiMalloc, usize::MAX);
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);
static PROMISED: AtomicUsize = AtomicUsize::new(0);

/// Anything smaller is let through unweighed, so that cancels and reports work on a full agent.
pub const SMALL_BYTES: usize = 16 << 10;
/// What a parsed JSON object, and any other value, takes beyond its text.
const OBJECT_BYTES: usize = 700;
const VALUE_BYTES: usize = 64;
const PROTOBUF_DEPTH_MAX: usize = 100;

/// Its value is the percentage of the limit that it may fill.
#[derive(Clone, Copy)]
pub enum Need {
    NewWork = 45,
    Reading = 55,
    RunningWork = 70,
    Connection = 80,
}

/// Room that is kept for what has yet to be allocated.
#[derive(Default)]
pub struct Promise(usize);

impl Drop for Promise {
    fn drop(&mut self) {
        PROMISED.fetch_sub(self.0, Relaxed);
    }
}

pub fn set_limit(bytes: u64) {
    LIMIT.store(bytes.try_into().unwrap_or(usize::MAX), Relaxed);
}

pub fn allocated() -> usize {
    ALLOCATOR.allocated()
}

/// The allocator keeps freed memory for some seconds, which is faster but is not counted.
fn purge_if_pressed() {
    static IS_PRESSED: AtomicBool = AtomicBool::new(false);
    let was_pressed = IS_PRESSED.load(Relaxed);
    let is_pressed = allocated() > LIMIT.load(Relaxed) / if was_pressed { 16 } else { 8 };
    if is_pressed != was_pressed {
        IS_PRESSED.store(is_pressed, Relaxed);
        mimalloc::collect(true);
        mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, if is_pressed { 0 } else { 1000 });
    }
}

/// For work that comes in bursts, as an idle allocator gives nothing back.
pub async fn purge_every(interval: Duration) {
    loop {
        tokio::time::sleep(interval).await;
        mimalloc::collect(true);
    }
}

impl Need {
    pub fn has_room(self, bytes: usize) -> bool {
        purge_if_pressed();
        self.could_fit(bytes.saturating_add(allocated() + PROMISED.load(Relaxed)))
    }

    pub fn promise(self, bytes: usize) -> Option<Promise> {
        self.has_room(bytes).then(|| {
            PROMISED.fetch_add(bytes, Relaxed);
            Promise(bytes)
        })
    }

    /// Whether there would be room if nothing else ran.
    pub fn could_fit(self, bytes: usize) -> bool {
        bytes <= LIMIT.load(Relaxed) / 100 * self as usize
    }
}

/// About what a JSON text takes once it is parsed.
pub fn json_weight(text: &[u8]) -> usize {
    let (mut weight, mut rest) = (text.len(), text);
    while let Some((byte, after)) = rest.split_first() {
        rest = after;
        match byte {
            b'{' => weight += OBJECT_BYTES,
            b'[' => weight += 4 * VALUE_BYTES,
            b',' => weight += VALUE_BYTES,
            b'"' => {
                while let Some(end) = memchr::memchr2(b'"', b'\\', rest) {
                    let is_escape = rest[end] == b'\\';
                    rest = rest.get(end + 1 + usize::from(is_escape)..).unwrap_or_default();
                    if !is_escape {
                        break;
                    }
                }
            }
            _ => {}
        }
    }
    weight
}

/// The same for a protobuf message. With no schema at hand, whatever reads as a message counts as one.
pub fn protobuf_weight(message: &[u8]) -> usize {
    fn nested_fields(mut rest: &[u8], depth: usize) -> usize {
        let mut count = 0;
        while depth < PROTOBUF_DEPTH_MAX
            && let Ok(key) = prost::encoding::decode_varint(&mut rest)
        {
            let length = match key & 7 {
                0 => prost::encoding::decode_varint(&mut rest).map(|_| 0),
                1 => Ok(8),
                2 => prost::encoding::decode_varint(&mut rest),
                5 => Ok(4),
                _ => Ok(0),
            };
            let Some((field, after)) = length.ok().and_then(|length| rest.split_at_checked(length as usize))
            else {
                break;
            };
            rest = after;
            count += if key & 7 == 2 { 1 + nested_fields(field, depth + 1) } else { 0 };
        }
        count
    }
    message.len() + nested_fields(message, 0) * OBJECT_BYTES / 2
}

/// Whether a reply that is being worked on may be parsed.
pub fn may_parse(reply: &[u8]) -> bool {
    reply.len() < SMALL_BYTES || Need::RunningWork.has_room(4 * json_weight(reply))
}
