//! A streamed response cut at the ends of its events, for passing them on byte for byte.

use std::{borrow::Cow, time::Duration};

use bytes::{Bytes, BytesMut};
use futures::FutureExt;
use memchr::memchr_iter;
use reqwest::Response;

use super::{
    events::{EventError, Framing, frame_reader},
    root_cause,
};

/// What has arrived already is passed on together, up to about this much.
const BATCH_BYTES: usize = 32 << 10;

pub struct Frames {
    response: Response,
    idle_timeout: Duration,
    frame_bytes_max: usize,
    cutter: Cutter,
    /// How the body ended, once it has.
    ending: Option<Result<(), EventError>>,
}

impl Frames {
    pub fn new(response: Response, framing: Framing, idle_timeout: Duration, frame_bytes_max: usize) -> Self {
        Self {
            response,
            idle_timeout,
            frame_bytes_max,
            cutter: Cutter::new(framing),
            ending: None,
        }
    }

    /// One or more whole frames. `None` is the body's orderly end. Safe to cancel.
    pub async fn next(&mut self) -> Result<Option<Vec<Bytes>>, EventError> {
        loop {
            let frames: Vec<_> = std::iter::from_fn(|| self.cutter.next()).collect();
            match &self.ending {
                _ if !frames.is_empty() => return Ok(Some(frames)),
                Some(Ok(())) => return Ok(self.cutter.rest().map(|rest| vec![rest])),
                Some(Err(error)) => return Err(error.clone()),
                None if self.cutter.buffer.len() > self.frame_bytes_max => {
                    return Err(EventError::TooLarge(self.frame_bytes_max));
                }
                None => {}
            }
            let chunk = tokio::time::timeout(self.idle_timeout, self.response.chunk()).await;
            self.add(chunk.map_err(|_| EventError::Silent(self.idle_timeout))?);
            while self.ending.is_none()
                && self.cutter.buffer.len() < BATCH_BYTES
                && let Some(chunk) = self.response.chunk().now_or_never()
            {
                self.add(chunk);
            }
        }
    }

    fn add(&mut self, chunk: reqwest::Result<Option<Bytes>>) {
        match chunk {
            Ok(Some(bytes)) => self.cutter.buffer.extend_from_slice(&bytes),
            Ok(None) => self.ending = Some(Ok(())),
            Err(error) => self.ending = Some(Err(EventError::Broken(root_cause(&error)))),
        }
    }
}

struct Cutter {
    framing: Framing,
    buffer: BytesMut,
    /// How much of it is known to hold no end.
    searched: usize,
}

impl Cutter {
    fn new(framing: Framing) -> Self {
        Self {
            framing,
            buffer: BytesMut::new(),
            searched: 0,
        }
    }

    fn next(&mut self) -> Option<Bytes> {
        let buffer = &self.buffer[..];
        let mut line_ends = memchr_iter(b'\n', &buffer[self.searched..]).map(|at| self.searched + at + 1);
        let length = match self.framing {
            Framing::ServerSent => {
                line_ends.find(|end| buffer[..*end].ends_with(b"\n\n") || buffer[..*end].ends_with(b"\n\r\n"))
            }
            Framing::Lines => line_ends.next(),
            Framing::Aws => {
                let stated = buffer
                    .first_chunk()
                    .map(|start| u32::from_be_bytes(*start).max(4) as usize);
                stated.filter(|length| *length <= buffer.len())
            }
        };
        self.searched = if length.is_some() { 0 } else { buffer.len() };
        Some(self.buffer.split_to(length?).freeze())
    }

    /// Some servers leave their last event open.
    fn rest(&mut self) -> Option<Bytes> {
        self.searched = 0;
        Some(self.buffer.split().freeze()).filter(|rest| !rest.is_empty())
    }
}

impl Framing {
    /// What `Events` would give for this frame, if anything.
    pub fn data_of(self, frame: &[u8]) -> Option<Cow<'_, str>> {
        let data = match self {
            Self::Aws => frame_reader()(&mut frame.into()).ok()??.into(),
            Self::Lines => Cow::Borrowed(str::from_utf8(frame).ok()?),
            Self::ServerSent => {
                let lines = str::from_utf8(frame).ok()?.trim_start_matches('\u{feff}').lines();
                let pieces = lines
                    .filter_map(|line| line.strip_prefix("data:"))
                    .map(|it| Cow::Borrowed(it.trim_start()));
                pieces.reduce(|all, more| Cow::Owned(all.into_owned() + "\n" + &more))?
            }
        };
        Some(data).filter(|data| !data.trim().is_empty())
    }
}

#[test]
fn events_are_found_whatever_their_line_ends_and_wherever_chunks_end() {
    let stream = b": ping\n\nevent: a\r\ndata: {\r\ndata: }\r\n\r\ndata:[DONE]";
    for size in 1..stream.len() {
        let mut cutter = Cutter::new(Framing::ServerSent);
        let mut frames = Vec::new();
        for chunk in stream.chunks(size) {
            cutter.buffer.extend_from_slice(chunk);
            frames.extend(std::iter::from_fn(|| cutter.next()));
        }
        frames.extend(cutter.rest());
        assert_eq!(frames.concat(), stream);
        let data: Vec<_> = frames
            .iter()
            .map(|frame| Framing::ServerSent.data_of(frame))
            .collect();
        assert_eq!(data, [None, Some("{\n}".into()), Some("[DONE]".into())]);
    }
}
