//! The block that each traced thread's GS base points to: byte offsets of its 64-bit fields.
//!
//! Stubs, the keeper, the ring reader and the BPF programs all use these offsets.

/// Holds [`MAGIC_WORD`].
pub const MAGIC: u64 = 0x00;
/// What shows a block to be callscope's.
pub const MAGIC_WORD: u64 = u64::from_le_bytes(*b"callscop");
/// Not zero while the thread is to be recorded: always, or inside a trigger.
pub const OPEN: u64 = 0x08;
/// The bytes ever written to the ring. Storing it commits a record.
pub const HEAD: u64 = 0x10;
/// Not zero while a stub makes a system call of its own, which is not the program's doing.
pub const IN_STUB: u64 = 0x18;
