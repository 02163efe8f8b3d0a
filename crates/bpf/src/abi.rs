// What the BPF programs and the Rust side share. The library expands this into Rust items, and
// build.rs into a C header in which `Op::Load` is `OP_LOAD` and `Step` is `struct step`.

shared! {
    /// Index in the ring map of the count of words that are reserved and not yet read.
    const RING_USED: usize = 0;
    /// Index of the count of words ever reserved.
    const RING_HEAD: usize = 1;
    /// Index of the count of records ever dropped.
    const RING_LOST: usize = 2;
    /// Index of the count of calls and hits that were left out because they ran in an interrupt.
    const RING_IN_INTERRUPTS: usize = 3;
    /// Index of the count of calls that found their task's shadow stack full.
    const RING_TOO_DEEP: usize = 4;
    /// Index of the count of rows ever claimed in the table of sums, which may pass its size.
    const RING_ROWS: usize = 5;
    /// Index of the first word of messages.
    const RING_DATA: usize = 8;
    /// The ring's capacity, a power of two. A message that starts near the end runs past it.
    const RING_WORDS: usize = 1 << 21;
    /// The words before a message's body: the [`Message`] (bits 0-15), its whole length (16-31)
    /// and the thread's id (32-63); then one word whose meaning depends on the message.
    const MESSAGE_WORDS: usize = 2;

    const MAX_SITES: usize = 200_000;
    const MAX_STEPS: usize = 1 << 18;
    const MAX_SYSCALLS: usize = 1024;
    /// How many operands a plan may have pending at once, a power of two.
    const MAX_OPERANDS: usize = 32;
    /// How many registers a plain site can record.
    const MAX_PLAIN_READS: usize = 6;

    /// How many groups of calls the kernel can add up. Calls of any further group go through the ring.
    const MAX_GROUPS: usize = 1 << 16;
    /// In place of the bucket of a duration: the group counts entries, or hits.
    const BUCKET_CALLS: u32 = u32::MAX;
    const BUCKET_HITS: u32 = u32::MAX - 1;
    /// Each power of two is divided into 2 to this power buckets, as in `report`'s histograms.
    const BUCKET_PRECISION: u32 = 5;

    /// The bits of [`Config::tally`].
    const TALLY_ON: u64 = 1;
    const TALLY_TIMED: u64 = 2;
    const TALLY_BY_COMM: u64 = 4;
    const TALLY_BY_PID: u64 = 8;
    const TALLY_BY_TID: u64 = 16;

    /// How many modules a trace can await, and how many sections of each it can refer to.
    const MAX_MODULES: usize = 64;
    const MAX_SECTIONS: usize = callscope_model::ModuleBuild::MAX_SECTIONS;
    /// Room for a module's name, padded with NULs.
    const MODULE_NAME_BYTES: usize = 64;

    /// How many integer arguments a syscall has, and a plain site can record.
    const MAX_ARGUMENTS: usize = 6;
    /// How many registers an entry can keep for its return.
    const MAX_KEPT: usize = 7;
    /// How many functions' cookies a session remembers.
    const CACHED_COOKIES: usize = 4096;

    /// The machine's registers. The processor's general ones come first, by their DWARF numbers.
    const REGISTER_SLOTS: usize = 64;
    const REG_FLAGS: u8 = 32;
    const REG_PROGRAM_COUNTER: u8 = 33;
    /// The first of the two words of the thread's name.
    const REG_COMM: u8 = 34;
    const REG_THREAD_POINTER: u8 = 36;
    /// The load bias of a uprobe's object.
    const REG_BIAS: u8 = 37;
    /// The address of a tracepoint's fields.
    const REG_CONTEXT: u8 = 38;
    /// The first of a syscall's arguments, which stay as they were until it returns.
    const REG_SYSCALL_ARGUMENTS: u8 = 39;
    /// Always zero.
    const REG_ZERO: u8 = 45;
    const NO_OPERAND: u8 = 46;

    /// The step follows a pointer of user code, which must not lead to kernel memory.
    const STEP_USER_ONLY: u8 = 1;

    const SITE_ENABLED: u8 = 1;
    /// The entry or a return of a trigger, which runs whether or not the gate is open.
    const SITE_TRIGGER: u8 = 2;
    /// An entry that keeps its argument registers, or a return that wants them.
    const SITE_ARGUMENTS: u8 = 4;
    /// Its plan only copies the first few argument registers in order, which needs no machine.
    const SITE_PLAIN: u8 = 8;
    /// It belongs to a trial, and fires only for the thread that is on trial.
    const SITE_TRIAL: u8 = 16;
    /// A plain site that copies the result in place of the first argument.
    const SITE_RESULT: u8 = 32;

    /// In place of a user id: any.
    const ANY_UID: u32 = u32::MAX;

    /// In a reading of a kprobe's skips: the CPU was outside the probe, so the count is exact.
    const SKIPS_SETTLED: u32 = 1;
    const SKIPS_UNIT: u32 = 2;

    /// The stack pointer of a syscall's records, above that of any kernel function.
    const SYSCALL_FRAME: u64 = u64::MAX;

    ---

    /// An operation of the stack machine that runs plans. After a fault the machine goes on with
    /// meaningless operands, up to the next operation that records or requires something.
    enum Op {
        /// The record is complete.
        End,
        /// Does no more than push the step's operand.
        Push,
        /// Pushes what argument number `small` was on entry.
        Entry,
        /// Pushes the [`TaskValue`] numbered `small`.
        Task,
        /// Pushes the anchor of section number `small` of the module's build with the id `count`.
        Section,
        /// Replaces an address by the `small` bytes there.
        Load,
        /// Starts to name the `struct path` at the address on top, or if `small` is zero the dentry.
        BeginPath,
        /// Runs once for each part of that name, and then replaces the address by the name's.
        WalkPath,
        /// Applies the `BinaryOp` numbered `small`.
        Binary,
        /// Skips `count` steps.
        Skip,
        /// Pops, and skips `count` steps if that was zero.
        SkipIfZero,
        /// Unless the byte `value` past the address on top is `small`, replaces the address by
        /// zero and skips `count` steps.
        MatchByte,
        /// Pops, and abandons the record if that was zero or a fault.
        Require,
        /// Pops and records a word.
        Word,
        /// Pops and records a status and a word.
        CheckedWord,
        /// Pops a length and an address, and records up to `count` bytes.
        Bytes,
        /// Pops an address, and records up to `count` bytes of text.
        Text,
        KernelStack,
        UserStack,
    }

    /// What the machine can find out about the current task.
    enum TaskValue {
        Pid,
        Tid,
        Uid,
        Cpu,
        Cgroup,
        /// The address of its `task_struct`.
        Task,
        /// What to add to the address of a per-CPU variable.
        CpuOffset,
    }

    /// What a site means for gates and for the count of losses.
    enum Kind {
        Entry,
        Return,
        Other,
    }

    /// What the programs tell the reader.
    enum Message {
        /// The second word is the position in the thread's user ring, or a uprobe's load bias.
        Record,
        /// The record of a syscall's entry that met a page not yet in memory.
        Provisional,
        /// The same entry, read again as the syscall returns.
        Amendment,
        /// The second word is the process id. The body is the thread's name.
        Named,
        /// The second word is a time. The body is a count of records dropped.
        Lost,
        /// A syscall is over, so no function that it called is still open. The second word is as
        /// for `Record`, and the body is a time.
        LeftKernel,
        /// The thread runs a new program. The second word is a time, and the body its new id.
        Execed,
        /// The second word is the time at which the thread began to exit.
        Exiting,
        /// The thread will say no more.
        Gone,
        /// The body is a [`Group`] that the table had no room for, and [`Figures`] to add to it.
        Tally,
    }

    /// Which tasks are traced, besides those that traced tasks start.
    enum Adopt {
        /// The process `Config::pid`, once it calls exec.
        AtExec,
        /// The process `Config::pid`.
        Process,
        /// All but the process `Config::pid`.
        AllOthers,
    }

    /// What becomes of the interrupts that arrive while a traced task runs.
    enum Interrupts {
        /// They are only counted.
        LeftOut,
        /// They are recorded, but the task's triggers do not cover them.
        Apart,
        /// They are recorded, and are inside whatever trigger the task is inside.
        Inside,
    }

    ---

    /// Fixed before the programs load, so that the verifier removes what is not needed.
    struct Config {
        /// The id of the cgroup to which tasks must belong, or 0.
        cgroup: u64,
        /// How calls are added up, if they are not recorded.
        tally: u64,
        /// The user id that tasks must have, or [`ANY_UID`].
        uid: u32,
        /// Of the automaton that tasks' names must pass: the states that any byte keeps.
        name_loops: u32,
        /// Its last state, or 0 if any name passes.
        name_end: u32,
        /// The inode of the pid namespace in which ids are given, or 0 for the initial one.
        pid_namespace: u32,
        pid: u32,
        /// The entries of the map of runs.
        runs: u32,
        /// An [`Adopt`].
        adopt: u8,
        /// An [`Interrupts`].
        interrupts: u8,
        /// Some of the three filters above is in force.
        filtered: u8,
        /// The hits of single kprobes are counted, to find those that the kernel skips.
        counts_skips: u8,
        /// Return hooks are on a shadow stack, which can overflow.
        shadow_stack: u8,
        /// Always zero, which the compiler does not know.
        never: u8,
        /// Threads have the patch engine's blocks.
        patched: u8,
        /// Only triggers, and what runs inside them, are recorded.
        triggered: u8,
    }

    /// One site. A link's cookie is the index of the first site at its address: for a function,
    /// that of the entry in the low half and of the return in the high half. Index 0 is no site.
    struct Slot {
        /// For a uprobe: its file address.
        address: u64,
        id: u32,
        /// The next site at the same address.
        next: u32,
        /// The index of the plan's first step.
        plan: u32,
        /// Pairs an entry's kept arguments with its returns.
        function: u32,
        /// Added to the stack pointer, in the record and in the plan.
        stack_offset: i32,
        /// For a plain site: how many words it records.
        plain_count: u16,
        /// A [`Kind`].
        kind: u8,
        flags: u8,
    }

    /// Calls that are added up together. What does not tell them apart is zero.
    struct Group {
        /// The halves of the thread's name.
        name_start: u64,
        name_end: u64,
        pid: u32,
        tid: u32,
        function: u32,
        /// The bucket of their durations, [`BUCKET_CALLS`] or [`BUCKET_HITS`].
        bucket: u32,
    }

    /// The sums of a group, in nanoseconds. The count is written last and read first.
    struct Figures {
        count: u64,
        total: u64,
        /// Leaves out the calls that ran inside another of the function.
        outermost: u64,
        /// Leaves out the time in probed callees.
        own: u64,
        min: u64,
        max: u64,
    }

    /// What has become of an awaited module.
    struct Loads {
        /// The id of the build that was loaded last, or 0.
        latest_build: u32,
        /// How often it was loaded in a build that had no probes.
        of_unknown_builds: u32,
    }

    struct Step {
        value: u64,
        count: u32,
        /// An [`Op`].
        op: u8,
        flags: u8,
        small: u8,
        /// Unless this is [`NO_OPERAND`], the step first pushes that register plus `value`.
        operand: u8,
    }
}
