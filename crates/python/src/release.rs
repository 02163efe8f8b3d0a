//! What differs between CPython's releases: the numbers of bytecodes, and the offsets of fields.
//!
//! The names are those of CPython's headers. Offsets are for a 64-bit build that has the GIL.

/// One minor release. Its layouts are frozen from the first release candidate on.
#[derive(Debug)]
pub(crate) struct Release {
    /// The 11 of 3.11.
    pub minor: u8,
    pub opcodes: Opcodes,
    pub thread: ThreadState,
    pub frame: Frame,
    pub code: CodeObject,
    /// `ob_item` of a tuple.
    pub tuple_items: i64,
    /// Where the characters of a compact string start, if it is ASCII and if it is not.
    pub ascii_text: i64,
    pub other_text: i64,
    /// An `int` keeps its sign and its count of digits in `lv_tag`, and not in `ob_size`.
    pub has_tagged_ints: bool,
    /// The low bits of a `_PyStackRef`, which are no part of the address.
    pub reference_tags: u64,
}

#[derive(Debug)]
pub(crate) struct Opcodes {
    /// `RESUME`, with its specialised and instrumented forms.
    pub resume: &'static [u8],
    /// `RETURN_VALUE` and `YIELD_VALUE`, with theirs.
    pub leave: &'static [u8],
    /// `RETURN_CONST`, with its instrumented form.
    pub return_const: &'static [u8],
    pub load_fast: u8,
    pub load_const: u8,
    pub reraise: u8,
    /// Those that run only with the JIT on: `ENTER_EXECUTOR` and `JUMP_BACKWARD_JIT`.
    pub jit: &'static [u8],
    /// `JUMP_BACKWARD`, if it calls the optimiser itself, and goes straight into what that compiles.
    pub optimising_jump: Option<u8>,
}

#[derive(Debug)]
pub(crate) struct ThreadState {
    /// The offsets of the pointers that lead to `current_frame`, one after the other.
    pub to_frame: &'static [i64],
    /// The same, for the type of the exception that is being raised.
    pub to_exception_type: &'static [i64],
    /// The count that is raised as a frame is left.
    pub recursion_remaining: i64,
}

#[derive(Debug)]
pub(crate) struct Frame {
    pub code: i64,
    pub globals: i64,
    pub locals: i64,
    pub quirks: Option<FirstFrames>,
}

/// What is peculiar to the frames of 3.11.
#[derive(Debug)]
pub(crate) struct FirstFrames {
    /// Tested as a frame is left. C calls count in the same `recursion_remaining`, and do not.
    pub is_entry: i64,
    /// When `throw()` finishes what a generator awaits, the generator goes on after its
    /// `JUMP_BACKWARD_NO_INTERRUPT`, and so passes no `RESUME`. These tell such a frame.
    pub owner: i64,
    pub prev_instr: i64,
    pub jump_backward_no_interrupt: u8,
}

#[derive(Debug)]
pub(crate) struct CodeObject {
    pub argcount: i64,
    pub kwonlyargcount: i64,
    pub firstlineno: i64,
    /// The type's `tp_basicsize`, which shows whether a build is laid out as expected.
    pub size: u64,
}

/// The offsets that all of these releases share.
pub(crate) mod offset {
    pub const OB_TYPE: i64 = 8;
    pub const OB_SIZE: i64 = 16;
    pub const TP_NAME: i64 = 24;
    pub const TP_BASICSIZE: i64 = 32;
    pub const TP_DEALLOC: i64 = 48;
    pub const INT_DIGITS: i64 = 24;
    pub const FLOAT_VALUE: i64 = 16;
    pub const STR_LENGTH: i64 = 16;
    pub const STR_STATE: i64 = 32;
    pub const BYTES_TEXT: i64 = 32;
    pub const LIST_ITEMS: i64 = 24;
    pub const CELL_CONTENT: i64 = 16;
    pub const MA_USED: i64 = 16;
    pub const MA_KEYS: i64 = 32;
    pub const MA_VALUES: i64 = 40;
    pub const DK_LOG2_INDEX_BYTES: i64 = 9;
    pub const DK_KIND: i64 = 10;
    pub const DK_NENTRIES: i64 = 24;
    pub const DK_INDICES: i64 = 32;
    pub const CO_CONSTS: i64 = 24;
    pub const CO_FLAGS: i64 = 48;
    pub const CO_LOCALSPLUSNAMES: i64 = 96;
    pub const CO_LOCALSPLUSKINDS: i64 = 104;
    pub const CO_FILENAME: i64 = 112;
    pub const CO_QUALNAME: i64 = 128;
}

pub(crate) const RELEASES: [Release; 4] = [
    Release {
        minor: 11,
        opcodes: Opcodes {
            resume: &[151, 150],
            leave: &[83, 86],
            return_const: &[],
            load_fast: 124,
            load_const: 100,
            reraise: 119,
            jit: &[],
            optimising_jump: None,
        },
        thread: ThreadState {
            to_frame: &[56, 8],
            to_exception_type: &[96],
            recursion_remaining: 32,
        },
        frame: Frame {
            code: 32,
            globals: 8,
            locals: 72,
            quirks: Some(FirstFrames {
                is_entry: 68,
                owner: 69,
                prev_instr: 56,
                jump_backward_no_interrupt: 134,
            }),
        },
        code: CodeObject { argcount: 56, kwonlyargcount: 64, firstlineno: 72, size: 184 },
        tuple_items: 24,
        ascii_text: 48,
        other_text: 72,
        has_tagged_ints: false,
        reference_tags: 0,
    },
    Release {
        minor: 12,
        opcodes: Opcodes {
            resume: &[151, 240],
            leave: &[83, 150, 242, 243],
            return_const: &[121, 247],
            load_fast: 124,
            load_const: 100,
            reraise: 119,
            jit: &[],
            optimising_jump: None,
        },
        thread: ThreadState {
            to_frame: &[56, 0],
            to_exception_type: &[96, offset::OB_TYPE],
            recursion_remaining: 28,
        },
        frame: Frame { code: 0, globals: 24, locals: 72, quirks: None },
        code: CodeObject { argcount: 52, kwonlyargcount: 60, firstlineno: 68, size: 192 },
        tuple_items: 24,
        ascii_text: 40,
        other_text: 56,
        has_tagged_ints: true,
        reference_tags: 0,
    },
    Release {
        minor: 13,
        opcodes: Opcodes {
            resume: &[149, 207, 236],
            leave: &[36, 118, 239, 241],
            return_const: &[103, 240],
            load_fast: 85,
            load_const: 83,
            reraise: 102,
            jit: &[70],
            optimising_jump: Some(77),
        },
        thread: ThreadState {
            to_frame: &[72],
            to_exception_type: &[112, offset::OB_TYPE],
            recursion_remaining: 44,
        },
        frame: Frame { code: 0, globals: 24, locals: 72, quirks: None },
        code: CodeObject { argcount: 52, kwonlyargcount: 60, firstlineno: 68, size: 200 },
        tuple_items: 24,
        ascii_text: 40,
        other_text: 56,
        has_tagged_ints: true,
        reference_tags: 0,
    },
    Release {
        minor: 14,
        opcodes: Opcodes {
            resume: &[128, 196, 245],
            leave: &[35, 120, 246, 247],
            return_const: &[],
            load_fast: 84,
            load_const: 82,
            reraise: 105,
            jit: &[255, 175],
            optimising_jump: None,
        },
        thread: ThreadState {
            to_frame: &[72],
            to_exception_type: &[112, offset::OB_TYPE],
            recursion_remaining: 48,
        },
        frame: Frame { code: 0, globals: 24, locals: 80, quirks: None },
        code: CodeObject { argcount: 52, kwonlyargcount: 60, firstlineno: 68, size: 208 },
        tuple_items: 32,
        ascii_text: 40,
        other_text: 56,
        has_tagged_ints: true,
        reference_tags: 3,
    },
];
