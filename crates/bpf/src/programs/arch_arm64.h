/* All that the programs know of arm64. arch_x86_64.h has the same names, and says what each is for. */
#pragma once

/* The smallest. A larger page is made of these. */
#define PAGE_SIZE 4096

#define POPPED_BY_RETURN 0

/* An exchange is the only store of BPF that is ordered. */
INLINE void store_release(u64 *word, u64 value)
{
	__sync_lock_test_and_set(word, value);
}

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct thread_info {
	unsigned long flags;
	u64 preempt_count;
};

struct thread_struct {
	struct {
		unsigned long tp_value;
	} uw;
};

struct task_struct___arm64 {
	struct thread_info thread_info;
	struct thread_struct thread;
};

#pragma clang attribute pop

/* As of the task's last switch. Before its first, a new program's is zero or the keeper's. */
INLINE u64 thread_pointer_of(struct task_struct *task)
{
	return ((struct task_struct___arm64 *)task)->thread.uw.tp_value;
}

/* Only for the current task, since this reads its memory. The word has a tag in its top byte. */
INLINE u64 block_address_of(struct task_struct *task)
{
	u64 block = 0, pointer = thread_pointer_of(task);
	if (pointer)
		bpf_probe_read_user(&block, sizeof(block), (void *)(pointer + 8));
	return block << 8 >> 8;
}

INLINE bool in_foreign_syscall(struct task_struct *task)
{
	const u64 TIF_32BIT = 1 << 22;
	return ((struct task_struct___arm64 *)task)->thread_info.flags & TIF_32BIT;
}

INLINE bool read_preempt_count(u32 *count)
{
	*count = ((struct task_struct___arm64 *)current_task())->thread_info.preempt_count;
	return true;
}

#define BREAKPOINT_IS_NMI false

INLINE void copy_registers(u64 *to, const struct pt_regs *from)
{
	const volatile struct user_pt_regs *saved = (const void *)from;
#pragma unroll
	for (int number = 0; number <= 30; number++)
		to[number] = saved->regs[number];
	to[REG_FLAGS] = saved->pstate;
	to[REG_PROGRAM_COUNTER] = saved->pc;
}

/* The last is where the function is to put a large result. */
INLINE void copy_arguments(u64 *to, const u64 *registers)
{
	__builtin_memcpy(to, registers, 6 * sizeof(u64));
	to[6] = registers[8];
}

#define REG_STACK_POINTER 31
#define REG_RESULT 0

#define UNWIND_REGISTERS(registers) registers[29], registers[30]
