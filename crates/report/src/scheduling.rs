//! A time off the CPU, as text for people.

use callscope_model::{Span, Waker};

use crate::escape::escape;

/// Its state, and what woke the thread.
pub fn span_text(span: &Span) -> String {
    let state = span.state.word();
    match &span.waker {
        None => format!("~ {state}"),
        Some(Waker::Thread(thread, comm)) => {
            format!("~ {state}, woken by {}/{}", escape(comm), thread.tid)
        }
        Some(Waker::SoftIrq) => format!("~ {state}, woken by a softirq"),
        Some(Waker::HardIrq) => format!("~ {state}, woken by an interrupt"),
    }
}
