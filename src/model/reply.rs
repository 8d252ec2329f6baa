//! What a response has said so far, in no provider's shape.

use serde_json::Value;

use super::{Failure, Stop, thinking::ThinkFilter};
use crate::conversation::{Fields, Piece, PieceKind};

const TOOL_CALLS_MAX: usize = 128;
const PIECES_MAX: usize = 4096;

/// A tool call as the model wrote it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RawCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
}

impl RawCall {
    fn has_whole_arguments(&self) -> bool {
        self.arguments.trim_end().ends_with('}')
            && serde_json::from_str::<serde::de::IgnoredAny>(&self.arguments).is_ok()
    }

    /// `arguments` may be JSON text, or the object itself.
    pub(super) fn new(id: &Value, name: &Value, arguments: &Value) -> Self {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        Self {
            id: text(id),
            name: text(name),
            arguments: if arguments.is_object() {
                arguments.to_string()
            } else {
                text(arguments)
            },
        }
    }
}

/// The number by which a stream refers to a part of its reply, if it has one.
pub(super) type Position = Option<u64>;

#[derive(Debug, Default)]
pub(super) struct Reply {
    /// Text that has not been handed on yet.
    pub fresh_text: String,
    pub calls: Vec<(Position, RawCall)>,
    pub pieces: Vec<(Position, Piece)>,
    /// How much has been written, of every kind.
    pub bytes: usize,
    pub model: Option<String>,
    /// A kind of content that was written and cannot be kept.
    pub unsupported: Option<&'static str>,
    pub stop: Option<Stop>,
    pub closed: bool,
    has_words: bool,
    think_filter: ThinkFilter,
}

impl Reply {
    /// For servers of open models, which may leave the model's thinking in its text.
    pub fn write_after_thinking(&mut self, text: &str) {
        if self.think_filter.is_open() || text.is_empty() {
            return self.write(text);
        }
        let bytes = self.bytes + text.len();
        let answer = self.think_filter.push(text);
        self.write(&answer);
        self.bytes = bytes;
    }

    fn release_held_text(&mut self) {
        let held = self.think_filter.finish();
        self.write(&held);
    }

    /// Puts an empty text field before everything else, unless the reply has thinking already.
    pub fn think_nothing(&mut self, field: &str) {
        if self
            .pieces
            .iter()
            .all(|(_, piece)| piece.kind != PieceKind::Opaque)
        {
            self.opaque(None, 0).insert(field.into(), "".into());
            self.pieces.rotate_right(1);
        }
    }

    pub fn write(&mut self, text: &str) {
        if text.is_empty() {
            return;
        }
        self.has_words = self.has_words || !text.trim().is_empty();
        match self.pieces.last_mut() {
            Some((
                _,
                Piece {
                    kind: PieceKind::Text(bytes),
                    fields,
                },
            )) if fields.is_empty() => {
                *bytes += text.len();
                self.bytes += text.len();
                self.fresh_text.push_str(text);
            }
            _ => self.write_apart(text),
        }
    }

    /// Text that is not joined to what came before.
    pub fn write_apart(&mut self, text: &str) {
        self.has_words = self.has_words || !text.trim().is_empty();
        self.bytes += text.len();
        self.fresh_text.push_str(text);
        self.push(None, PieceKind::Text(text.len()));
    }

    /// Adds a piece of a tool call. Some servers give every call the same position, or none, and others
    /// give every piece a new id. So a new id starts a new call only if the piece begins like one.
    pub fn write_call(&mut self, position: Position, piece: RawCall) {
        let open = self
            .calls
            .iter_mut()
            .rev()
            .find(|(known, _)| *known == position)
            .map(|(_, call)| call);
        let continues = |call: &&mut RawCall| match piece.id.is_empty() {
            true => position.is_some() || piece.name.is_empty(),
            false if call.id == piece.id || piece.name.is_empty() || call.name.is_empty() => true,
            false => call.name == piece.name && position.is_some() && !call.has_whole_arguments(),
        };
        match open.filter(continues) {
            Some(call) => {
                self.bytes += piece.arguments.len();
                call.arguments += &piece.arguments;
                if call.name.is_empty() {
                    call.name = piece.name;
                }
            }
            None => self.add_call(position, piece),
        }
    }

    pub fn add_call(&mut self, position: Position, call: RawCall) {
        self.release_held_text();
        self.bytes += call.id.len() + call.name.len() + call.arguments.len();
        self.calls.push((position, call));
        self.push(position, PieceKind::Call);
    }

    /// Adds a field to the latest text or call, to be sent back with it.
    pub fn annotate(&mut self, name: &str, value: &Value) {
        let latest = self
            .pieces
            .iter_mut()
            .rev()
            .find(|(_, piece)| piece.kind != PieceKind::Opaque);
        if let Some((_, piece)) = latest
            && !value.is_null()
        {
            self.bytes += value.to_string().len();
            piece.fields.insert(name.into(), value.clone());
        }
    }

    /// The opaque piece at `position`, which grows by about `bytes`.
    pub fn opaque(&mut self, position: Position, bytes: usize) -> &mut Fields {
        self.bytes += bytes;
        let known = self
            .pieces
            .iter()
            .rposition(|(at, piece)| *at == position && piece.kind == PieceKind::Opaque);
        let index = known.unwrap_or_else(|| self.push(position, PieceKind::Opaque));
        &mut self.pieces[index].1.fields
    }

    /// Appends to a text field of an opaque piece.
    pub fn think(&mut self, position: Position, field: &str, more: Option<&str>) {
        if let Some(more) = more.filter(|more| !more.is_empty()) {
            append(self.opaque(position, more.len()), field, more);
        }
    }

    /// Some gateways send several reasons. Any that says that the answer is not whole stands.
    pub fn stopped(&mut self, stop: Stop) {
        self.release_held_text();
        self.stop
            .take_if(|known| matches!(known, Stop::Finished | Stop::ToolUse));
        self.stop.get_or_insert(stop);
    }

    pub fn name_model(&mut self, name: Option<&str>) {
        if let Some(name) = name.filter(|name| !name.is_empty() && self.model.as_deref() != Some(name)) {
            self.model = Some(name.into());
        }
    }

    /// Whether it has neither an answer nor a tool call.
    pub fn is_blank(&self) -> bool {
        !self.has_words && self.calls.is_empty()
    }

    /// For a reply that is only passed on. Its size, its ending and whether it is blank stay known.
    pub fn forget_content(&mut self) {
        self.fresh_text.clear();
        self.pieces.clear();
        self.calls
            .drain(..self.calls.len().saturating_sub(TOOL_CALLS_MAX));
        self.calls.iter_mut().for_each(|(_, call)| call.arguments.clear());
    }

    pub fn check_size(&self, bytes_max: usize) -> Result<(), Failure> {
        if self.calls.len() > TOOL_CALLS_MAX {
            return Err(Failure::permanent(format!(
                "the model made more than {TOOL_CALLS_MAX} tool calls at once"
            )));
        }
        if self.bytes > bytes_max || self.pieces.len() > PIECES_MAX {
            return Err(Failure::permanent(format!(
                "the reply has more than {bytes_max} bytes or {PIECES_MAX} parts"
            )));
        }
        Ok(())
    }

    fn push(&mut self, position: Position, kind: PieceKind) -> usize {
        self.pieces.push((
            position,
            Piece {
                kind,
                fields: Fields::new(),
            },
        ));
        self.pieces.len() - 1
    }
}

pub(super) fn append(fields: &mut Fields, field: &str, more: &str) {
    match fields.get_mut(field) {
        Some(Value::String(text)) => text.push_str(more),
        _ => drop(fields.insert(field.into(), more.into())),
    }
}
