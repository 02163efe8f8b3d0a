/* The programs that the kernel calls. The loader picks those that a trace needs. */
#include "sites.h"

/* The kernel lets only programs under a GPL-compatible licence read its memory. */
const char licence[] SEC("license") = "Dual MIT/GPL";

/* Cookies, by syscall number. */
MAP(syscalls, MAP_ARRAY, u32, u64, MAX_SYSCALLS, 0);

INLINE void copy_registers(struct hit *hit, const struct pt_regs *from)
{
	u64 *to = hit->registers;
	to[REG_RAX] = from->ax, to[REG_RCX] = from->cx, to[REG_RDX] = from->dx;
	to[REG_RBX] = from->bx, to[REG_RSP] = from->sp, to[REG_RBP] = from->bp;
	to[REG_RSI] = from->si, to[REG_RDI] = from->di, to[REG_R8] = from->r8;
	to[REG_R9] = from->r9, to[REG_R10] = from->r10, to[REG_R11] = from->r11;
	to[REG_R12] = from->r12, to[REG_R13] = from->r13, to[REG_R14] = from->r14;
	to[REG_R15] = from->r15, to[REG_FLAGS] = from->flags, to[REG_IP] = from->ip;
}

/* Both ends of a call. A non-zero result spares the call its return probe. */
SEC("kprobe.session")
int session(struct pt_regs *registers)
{
	struct thread *thread = current_thread();
	if (!thread)
		return 1;
	bool new_style = bpf_session_cookie___with_context;
	bool returning = new_style ? bpf_session_is_return___with_context(registers) :
				     bpf_session_is_return();
	u64 *frame = new_style ? bpf_session_cookie___with_context(registers) : bpf_session_cookie();
	if (!frame)
		return 1;
	if (!returning)
		*frame = registers->sp;

	struct hit hit = { .stack_pointer = *frame, .open = true };
	hit.context = context_of(thread, hit.stack_pointer, false);
	if (!returning && !admit(thread, &hit))
		return 1;
	hit.site = attach_cookie(registers) >> (returning ? 32 : 0);
	copy_registers(&hit, registers);
	hit.registers[REG_RSP] = hit.stack_pointer;
	return fire(registers, thread, &hit, false) ? 0 : 1;
}

/* An entry, a return or a line. A return's cookie has only its high half. */
INLINE int on_kprobe(struct pt_regs *registers)
{
	struct thread *thread = current_thread();
	if (!thread)
		return 0;
	u64 cookie = attach_cookie(registers);
	bool returning = cookie >> 32;
	/* A return probe runs once the return address has been popped. */
	struct hit hit = { .stack_pointer = registers->sp - (returning ? 8 : 0) };
	hit.context = context_of(thread, hit.stack_pointer, true);
	if (!admit(thread, &hit))
		return 0;
	hit.site = cookie | cookie >> 32;
	copy_registers(&hit, registers);
	hit.registers[REG_RSP] = hit.stack_pointer;
	if (fire(registers, thread, &hit, false) && hit.context == CONTEXT_TASK)
		thread->entered = true;
	return 0;
}

SEC("kprobe")
int kprobe_single(struct pt_regs *registers)
{
	return on_kprobe(registers);
}

SEC("kprobe.multi")
int kprobe_multi(struct pt_regs *registers)
{
	return on_kprobe(registers);
}

/* A zero result would hide the event from other users of the tracepoint. */
SEC("tracepoint")
int trace_event(void *fields)
{
	struct thread *thread = current_thread();
	if (!thread)
		return 1;
	struct hit hit = { .registers[REG_RDI] = (u64)fields };
	/* This program runs on the stack of the code that fired it. */
	hit.stack_pointer = (u64)&hit;
	hit.context = context_of(thread, (u64)&hit, false);
	if (admit(thread, &hit)) {
		hit.site = attach_cookie(fields);
		fire(fields, thread, &hit, false);
	}
	return 1;
}

/* Sleepable, so that it can read pages that the program has not touched yet. */
SEC("uprobe.s")
int user_probe(struct pt_regs *registers)
{
	struct thread *thread = current_thread();
	if (!thread)
		return 0;
	struct hit hit = { .source = SOURCE_UPROBE, .stack_pointer = registers->sp };
	hit.open = !config.triggered || thread->user_triggers;
	hit.site = attach_cookie(registers);
	copy_registers(&hit, registers);
	thread->busy = true;
	fire(registers, thread, &hit, true);
	thread->busy = false;
	return 0;
}

/* The arguments of the raw tracepoints sys_enter and sys_exit. */
struct syscall_event {
	u64 registers;
	u64 number_or_result;
};

/* The fourth argument is in r10, but plans name the registers of a function call. */
INLINE void fire_syscall(struct syscall_event *event, struct thread *thread, struct hit *hit)
{
	const struct pt_regs *user = user_registers(current_task());
	u64 *from = thread->syscall_arguments, *to = hit->registers;
	to[REG_RDI] = from[0], to[REG_RSI] = from[1], to[REG_RDX] = from[2];
	to[REG_RCX] = from[3], to[REG_R8] = from[4], to[REG_R9] = from[5];
	to[REG_RAX] = event->number_or_result;
	to[REG_RSP] = user->sp, to[REG_RBP] = user->bp, to[REG_IP] = user->ip;
	thread->busy = true;
	fire(event, thread, hit, false);
	thread->busy = false;
}

SEC("raw_tp/sys_enter")
int sys_enter(struct syscall_event *event)
{
	u32 number = event->number_or_result;
	u64 *found = map_lookup(&syscalls, &number);
	struct task_struct *task = current_task();
	if (!found || !*found || task->thread_info.status & TS_COMPAT)
		return 0;
	u64 cookie = *found;
	struct thread *thread = current_thread();
	struct hit hit = { .source = SOURCE_SYSCALL, .stack_pointer = SYSCALL_FRAME, .site = cookie };
	if (!thread || !admit(thread, &hit))
		return 0;

	const struct pt_regs *user = user_registers(task);
	u64 *to = thread->syscall_arguments;
	to[0] = user->di, to[1] = user->si, to[2] = user->dx;
	to[3] = user->r10, to[4] = user->r8, to[5] = user->r9;
	fire_syscall(event, thread, &hit);
	thread->syscall_retry = hit.retry;
	thread->syscall_return = hit.records || hit.retry ? cookie >> 32 : 0;
	return 0;
}

/* By now the kernel has brought in the pages that the entry could not read. */
SEC("raw_tp/sys_exit")
int sys_exit(struct syscall_event *event)
{
	u64 task = (u64)current_task();
	struct thread *thread = map_lookup(&threads, &task);
	if (!thread || !thread->syscall_return)
		return 0;
	struct hit hit = { .source = SOURCE_SYSCALL, .stack_pointer = SYSCALL_FRAME, .open = true };
	if (thread->syscall_retry) {
		hit.site = thread->syscall_retry;
		hit.amending = true;
		fire_syscall(event, thread, &hit);
		hit.amending = false;
	}
	hit.site = thread->syscall_return;
	fire_syscall(event, thread, &hit);
	thread->syscall_return = 0;
	return 0;
}

/* Outside sessions a return probe can be missed silently. This is where that shows. */
SEC("raw_tp/sys_exit")
int left_kernel(void *event)
{
	u64 task = (u64)current_task();
	struct thread *thread = map_lookup(&threads, &task);
	if (!thread || !thread->entered)
		return 0;
	thread->entered = !notify(MESSAGE_LEFT_KERNEL, thread->tid, thread->position, monotonic_ns());
	if (thread->gates[CONTEXT_TASK].stack_pointer != SYSCALL_FRAME)
		thread->gates[CONTEXT_TASK].stack_pointer = 0;
	return 0;
}

/* The arguments of the scheduler's raw tracepoints. Only a fork has a child. */
struct task_event {
	u64 task, child;
};

SEC("raw_tp/sched_process_fork")
int task_forked(struct task_event *event)
{
	if (config.adopt == ADOPT_ALL_OTHERS || !current_thread())
		return 0;
	struct thread *child = add_thread(event->child);
	if (child)
		child->inherited_block = current_task()->thread.gsbase;
	return 0;
}

SEC("raw_tp/sched_process_exec")
int task_execed(struct task_event *event)
{
	u64 task = event->task;
	struct thread *thread = map_lookup(&threads, &task);
	if (!thread) {
		if (config.adopt == ADOPT_AT_EXEC && visible_id(true) == config.pid)
			add_thread(task);
		return 0;
	}
	if (thread->introduced)
		notify(MESSAGE_EXECED, thread->tid, monotonic_ns(), visible_id(false));
	thread->introduced = thread->block_open = false;
	thread->inherited_block = thread->position = 0;
	thread->syscall_retry = thread->user_triggers = 0;
	return 0;
}

SEC("raw_tp/sched_process_exit")
int task_exiting(struct task_event *event)
{
	u64 task = event->task;
	struct thread *thread = map_lookup(&threads, &task);
	if (thread && thread->introduced && send_news(thread))
		notify(MESSAGE_EXITING, thread->tid, monotonic_ns(), 0);
	return 0;
}

/* An exiting task still closes its files, so it is followed until the kernel frees it. */
SEC("raw_tp/sched_process_free")
int task_freed(struct task_event *event)
{
	u64 task = event->task;
	struct thread *thread = map_lookup(&threads, &task);
	if (!thread)
		return 0;
	if (thread->introduced)
		notify(MESSAGE_GONE, thread->tid, 0, 0);
	map_delete(&threads, &task);
	return 0;
}
