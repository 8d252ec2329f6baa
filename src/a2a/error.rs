#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    Parse,
    InvalidRequest,
    MethodNotFound,
    InvalidParams,
    Internal,
    /// Nothing was done, and the same request may work later.
    Unavailable,
    TaskNotFound,
    TaskNotCancelable,
    PushNotificationNotSupported,
    UnsupportedOperation,
    ContentTypeNotSupported,
    VersionNotSupported,
    Unauthenticated,
    PermissionDenied,
    TooLarge,
    BudgetExceeded,
}

impl ErrorKind {
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { kind: self, message: message.into() }
    }

    /// The JSON-RPC code, and the reason for `google.rpc.ErrorInfo`.
    pub fn identity(self) -> (i32, &'static str) {
        match self {
            Self::Parse => (-32700, "PARSE_ERROR"),
            Self::InvalidRequest => (-32600, "INVALID_REQUEST"),
            Self::TooLarge => (-32600, "REQUEST_TOO_LARGE"),
            Self::MethodNotFound => (-32601, "METHOD_NOT_FOUND"),
            Self::InvalidParams => (-32602, "INVALID_PARAMS"),
            Self::Internal => (-32603, "INTERNAL_ERROR"),
            Self::Unavailable => (-32603, "UNAVAILABLE"),
            Self::Unauthenticated => (-32000, "UNAUTHENTICATED"),
            Self::PermissionDenied => (-32000, "PERMISSION_DENIED"),
            Self::BudgetExceeded => (-32000, "BUDGET_EXCEEDED"),
            Self::TaskNotFound => (-32001, "TASK_NOT_FOUND"),
            Self::TaskNotCancelable => (-32002, "TASK_NOT_CANCELABLE"),
            Self::PushNotificationNotSupported => (-32003, "PUSH_NOTIFICATION_NOT_SUPPORTED"),
            Self::UnsupportedOperation => (-32004, "UNSUPPORTED_OPERATION"),
            Self::ContentTypeNotSupported => (-32005, "CONTENT_TYPE_NOT_SUPPORTED"),
            Self::VersionNotSupported => (-32009, "VERSION_NOT_SUPPORTED"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
}
