/* All that the programs know of x86-64. Another processor needs a header with the same names. */
#pragma once

#define PAGE_SIZE 4096

/* How far a return moves the stack pointer, which at the entry points to the return address. */
#define POPPED_BY_RETURN 8

/*
 * Stores a word so that whoever loads it with acquire ordering also sees all earlier stores.
 * x86 keeps stores in order, so only the compiler must be held back. A weakly ordered processor
 * needs an atomic exchange here.
 */
INLINE void store_release(u64 *word, u64 value)
{
	barrier();
	*(volatile u64 *)word = value;
}

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct thread_info {
	u32 status;
};

struct thread_struct {
	unsigned long fsbase, gsbase;
};

struct task_struct___x86 {
	struct thread_info thread_info;
	struct thread_struct thread;
};

struct pcpu_hot {
	int preempt_count;
};

#pragma clang attribute pop

/* The base of a task's thread-local storage. */
INLINE u64 thread_pointer_of(struct task_struct *task)
{
	return ((struct task_struct___x86 *)task)->thread.fsbase;
}

/* Where the patch engine's stubs find a task's block, or 0. */
INLINE u64 block_address_of(struct task_struct *task)
{
	return ((struct task_struct___x86 *)task)->thread.gsbase;
}

/* The task is in a 32-bit syscall, whose number means something else. */
INLINE bool in_foreign_syscall(struct task_struct *task)
{
	const u32 TS_COMPAT = 2;
	return ((struct task_struct___x86 *)task)->thread_info.status & TS_COMPAT;
}

/* From 6.2 to 6.14 the preemption count is a member of pcpu_hot. */
extern const int __preempt_count OPTIONAL_SYMBOL;
extern const struct pcpu_hot pcpu_hot OPTIONAL_SYMBOL;

/* Returns false if the kernel keeps it in a place that is not known. */
INLINE bool read_preempt_count(u32 *count)
{
	if (&__preempt_count)
		*count = *(int *)bpf_this_cpu_ptr(&__preempt_count);
	else if (&pcpu_hot)
		*count = ((struct pcpu_hot *)bpf_this_cpu_ptr(&pcpu_hot))->preempt_count;
	else
		return false;
	return true;
}

/* A kprobe's breakpoint is handled as if it were an NMI, and counts as one. */
#define BREAKPOINT_IS_NMI true

/* Fills the machine's registers, all but the stack pointer. */
INLINE void copy_registers(u64 *to, const struct pt_regs *from)
{
	to[REG_RAX] = from->rax;
	to[REG_RDX] = from->rdx;
	to[REG_RCX] = from->rcx;
	to[REG_RBX] = from->rbx;
	to[REG_RSI] = from->rsi;
	to[REG_RDI] = from->rdi;
	to[REG_RBP] = from->rbp;
	to[REG_R8] = from->r8;
	to[REG_R9] = from->r9;
	to[REG_R10] = from->r10;
	to[REG_R11] = from->r11;
	to[REG_R12] = from->r12;
	to[REG_R13] = from->r13;
	to[REG_R14] = from->r14;
	to[REG_R15] = from->r15;
	to[REG_FLAGS] = from->eflags;
	to[REG_PROGRAM_COUNTER] = from->rip;
}

/* The arguments of a function, from the machine's registers at its entry. */
INLINE void copy_arguments(u64 *to, const u64 *registers)
{
	to[0] = registers[REG_RDI];
	to[1] = registers[REG_RSI];
	to[2] = registers[REG_RDX];
	to[3] = registers[REG_RCX];
	to[4] = registers[REG_R8];
	to[5] = registers[REG_R9];
}

/* The machine's registers that have a role. A syscall's number comes in the result's register. */
#define REG_STACK_POINTER REG_RSP
#define REG_RESULT REG_RAX

/* What unwinding a copy of the stack starts from, after the program counter. */
#define UNWIND_REGISTERS(registers) registers[REG_RBP]
