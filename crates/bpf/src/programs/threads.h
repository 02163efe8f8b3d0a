/* Which tasks are traced, and what is remembered about each. */
#pragma once

#include "ring.h"
#include "tasks.h"

enum { CONTEXT_TASK, CONTEXT_SOFTIRQ, CONTEXT_HARDIRQ, CONTEXT_NMI, CONTEXTS };

/* The outermost open call of a kernel trigger. Unlike a depth, it cannot stay stuck after a
 * missed return: any probe further up the stack shows that the call is over. */
struct gate {
	u64 stack_pointer;
	u32 function;
	/* Its entry found no room. */
	bool dropped;
};

struct thread {
	/* As last reported. */
	u64 name[2];
	u64 stack_low, stack_high;
	struct gate gates[CONTEXTS];
	/* Records dropped and not yet reported. */
	u64 lost;
	/* The block that the thread was born with, which is its parent's. */
	u64 inherited_block;
	/* The head of its user ring, as last read. */
	u64 position;
	/* The stack pointer of an open trigger that is a uprobe, and whose entry found no room. */
	u64 dropped_user_trigger;
	/* Turns a pointer into a number: the verifier forgets what is stored in a map. */
	volatile u64 scratch;
	u64 syscall_arguments[MAX_ARGUMENTS];
	/* The sites to run when the current syscall returns: its entry again, and its return. */
	u32 syscall_retry, syscall_return;
	u32 tid;
	/* Open calls of triggers that are uprobes. */
	u32 user_triggers;
	/* The task's count of calls that were too deep, as last read. */
	i32 overruns;
	/* Idle tasks all have the id 0. This part of a record's context tells them apart. */
	u16 idle_lane;
	/* The fields above that identify the thread are filled in, and the reader knows it. */
	bool introduced;
	/* Whether its block was open, as last read. */
	bool block_open;
	/* A program is running for it, so kernel probes that fire are the tracer's own doing. */
	bool busy;
	/* A kernel function was entered since the last syscall returned. */
	bool entered;
	bool overruns_known;
	/* SITE_TRIAL if it is callscope's own, and makes the calls by which probes are tried. */
	u8 on_trial;
};

/* A thread is found by the address of its task, which unlike its id survives exec. The address
 * chooses a bucket, since the kernel reads an array with no call. */
struct bucket {
	/* 0 if it is free. */
	u64 task;
	/* How many threads found it taken, and are in `overflow`. */
	u64 overflowed;
	struct thread thread;
};

#define BUCKET_BITS 10
MAP(buckets, BPF_MAP_TYPE_ARRAY, u32, struct bucket, 1 << BUCKET_BITS, 0);
MAP(overflow, BPF_MAP_TYPE_HASH, u64, struct thread, 32768, 0);

/* Too large for the stack, and never written. */
static struct thread new_thread;

INLINE struct bucket *bucket_of(u64 task)
{
	/* The verifier allows no arithmetic on a pointer, but takes a copy of its half for a number. */
	u32 low;
	asm volatile("%0 = %1" : "=w"(low) : "w"((u32)task));
	u32 index = low * 0x9e3779b1 >> (32 - BUCKET_BITS);
	return bpf_map_lookup_elem(&buckets, &index);
}

INLINE struct thread *known_thread(u64 task)
{
	struct bucket *bucket = bucket_of(task);
	if (!bucket)
		return NULL;
	if (bucket->task == task)
		return &bucket->thread;
	return bucket->overflowed ? bpf_map_lookup_elem(&overflow, &task) : NULL;
}

/* An interrupt may have added the task meanwhile. */
INLINE struct thread *add_thread(u64 task)
{
	struct bucket *bucket = bucket_of(task);
	if (!bucket)
		return NULL;
	u64 occupant = __sync_val_compare_and_swap(&bucket->task, 0, task);
	if (!occupant || occupant == task)
		return &bucket->thread;
	__sync_fetch_and_add(&bucket->overflowed, 1);
	if (bpf_map_update_elem(&overflow, &task, &new_thread, BPF_NOEXIST))
		__sync_fetch_and_add(&bucket->overflowed, -1);
	struct thread *thread = bpf_map_lookup_elem(&overflow, &task);
	if (!thread)
		add_to_total(RING_LOST, 1);
	return thread;
}

INLINE void remove_thread(u64 task)
{
	struct bucket *bucket = bucket_of(task);
	if (bucket && bucket->task == task) {
		bucket->thread = new_thread;
		store_release(&bucket->task, 0);
	} else if (bucket && !bpf_map_delete_elem(&overflow, &task)) {
		__sync_fetch_and_add(&bucket->overflowed, -1);
	}
}

/* The state of the current task, or NULL if it is not traced. */
INLINE struct thread *thread_of(struct task_struct *current)
{
	u64 task = (u64)current;
	struct thread *thread = known_thread(task);
	if (thread || config.adopt == ADOPT_AT_EXEC)
		return thread;
	int pid = visible_id(true);
	if (pid == NOT_VISIBLE || (pid == config.pid) != (config.adopt == ADOPT_PROCESS))
		return NULL;
	if (config.filtered && !passes_filters())
		return NULL;
	return add_thread(task);
}

/* The total of all threads lets the reader account for those that never report. */
INLINE void lose(struct thread *thread, u64 records)
{
	__sync_fetch_and_add(&thread->lost, records);
	add_to_total(RING_LOST, records);
}

/* Tells the reader what it must know before the current thread's next record: its name, if that
 * is new, and its losses. Returns false if there was no room. */
GLOBAL int send_updates(struct thread *thread)
{
	if (!thread)
		return false;
	struct task_struct *task = current_task();
	const u64 *name = (const u64 *)task->comm;
	if (!thread->introduced || thread->name[0] != name[0] || thread->name[1] != name[1]) {
		int pid = visible_id(true), tid = visible_id(false);
		/* A task that has been reaped still runs for a moment, without an id. */
		if (pid == NOT_VISIBLE || tid == NOT_VISIBLE)
			return thread->introduced;
		u64 *message = reserve(2, ROOM_FOR_ENDS);
		if (!message)
			return false;
		thread->tid = tid;
		thread->idle_lane = tid ? 0 : (bpf_get_smp_processor_id() + 1) * CONTEXTS;
		message[MESSAGE_WORDS] = thread->name[0] = name[0];
		message[MESSAGE_WORDS + 1] = thread->name[1] = name[1];
		commit(message, MESSAGE_NAMED, 2, thread->tid, pid);
		thread->introduced = true;
	}
	u64 lost = __sync_lock_test_and_set(&thread->lost, 0);
	if (lost && !notify(MESSAGE_LOST, thread->tid, bpf_ktime_get_ns(), lost))
		__sync_fetch_and_add(&thread->lost, lost);
	return true;
}

INLINE bool has_updates(struct thread *thread, struct task_struct *current)
{
	const u64 *name = (const u64 *)current->comm;
	return (thread->name[0] ^ name[0]) | (thread->name[1] ^ name[1]) | thread->lost |
	       !thread->introduced;
}

/*
 * From Linux 6.14, return hooks are kept on a small shadow stack of each task's own. The kernel runs
 * no probe for a call that finds it full, and only raises a counter of the task.
 */
INLINE void count_calls_too_deep(struct task_struct *task, struct thread *thread)
{
	if (!config.shadow_stack || !bpf_core_field_exists(task->trace_overrun))
		return;
	i32 overruns = task->trace_overrun.counter;
	i32 calls = overruns - thread->overruns;
	if (thread->overruns_known && calls > 0) {
		lose(thread, 2 * calls);
		add_to_total(RING_TOO_DEEP, calls);
	}
	thread->overruns = overruns;
	thread->overruns_known = true;
}

/* The kernels that have this also count disabled interrupts in bits 16 to 23 of the preemption
 * count, and have moved the counts of hard interrupts and NMIs up by a byte. */
extern const unsigned long local_interrupt_disable_state OPTIONAL_SYMBOL;

/* Whether kernel code with this stack pointer works for the task or for an interrupt. */
INLINE u32 context_of(struct thread *thread, u64 stack_pointer, bool may_be_breakpoint)
{
	const u32 SERVING_SOFTIRQ = 0x100;
	u32 count;
	/* This makes the trial fail, so nothing is traced on the strength of a guess. */
	if (!read_preempt_count(&count))
		return CONTEXT_NMI;
	u32 interrupts = &local_interrupt_disable_state ? count >> 24 : count >> 16;
	u32 hard_interrupts = interrupts & 0xf;
	u32 nmis = interrupts >> 4 & 0x7;
	if (BREAKPOINT_IS_NMI && may_be_breakpoint && nmis) {
		/* An NMI is counted in both. */
		nmis--;
		hard_interrupts--;
	}
	if (nmis)
		return CONTEXT_NMI;
	if (hard_interrupts)
		return CONTEXT_HARDIRQ;
	if (count & SERVING_SOFTIRQ)
		return CONTEXT_SOFTIRQ;

	/* The count misses the first and last steps of an interrupt, but the stack shows them. */
	if (!thread->stack_high) {
		struct task_struct *task = current_task();
		thread->stack_low = (u64)task->stack;
		thread->stack_high = (u64)user_registers(task);
	}
	bool on_task_stack = stack_pointer >= thread->stack_low && stack_pointer <= thread->stack_high;
	return on_task_stack ? CONTEXT_TASK : CONTEXT_HARDIRQ;
}

enum block_state {
	/* The kernel is working for the keeper, or for a thread that is not patched yet. */
	BLOCK_STATE_ABSENT,
	/* The kernel is working for a stub. */
	BLOCK_STATE_IN_STUB,
	BLOCK_STATE_IN_PROGRAM,
};

/* Refreshes what is known from the block of a patched thread, and returns a block state. */
GLOBAL int read_block(struct thread *thread)
{
	struct task_struct *task = current_task();
	u64 address = block_address_of(task);
	if (!thread || !address || address == thread->inherited_block || !task->mm)
		return BLOCK_STATE_ABSENT;
	u64 block[BLOCK_IN_STUB / 8 + 1];
	/* If the page is not in memory, no stub has written to it lately. */
	if (bpf_probe_read_user(block, sizeof(block), (void *)address))
		return BLOCK_STATE_IN_PROGRAM;
	if (block[BLOCK_MAGIC / 8] != BLOCK_MAGIC_WORD)
		return BLOCK_STATE_ABSENT;
	thread->position = block[BLOCK_HEAD / 8];
	thread->block_open = block[BLOCK_OPEN / 8];
	return block[BLOCK_IN_STUB / 8] ? BLOCK_STATE_IN_STUB : BLOCK_STATE_IN_PROGRAM;
}
