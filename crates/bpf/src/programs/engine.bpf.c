/* The programs that the kernel calls. The loader picks those that a trace needs. */
#include "runs.h"
#include "skipped.h"

/* The kernel lets only programs under a GPL-compatible licence read its memory. */
const char licence[] SEC("license") = "Dual MIT/GPL";

/* Cookies, by syscall number. */
MAP(syscalls, BPF_MAP_TYPE_ARRAY, u32, u64, MAX_SYSCALLS, 0);

/* Runs the sites of a probe on an instruction. Returns whether the call's return is wanted. */
INLINE bool fire(struct task_struct *task, struct thread *thread, struct hit *hit,
		 struct pt_regs *from)
{
	struct slot *site = first_site(hit);
	if (!site)
		return false;
	if (site->flags & SITE_PLAIN && !site->next) {
		record_plain(task, thread, hit, site, from);
		return hit->wants_return;
	}

	struct run *run = begin_run(task, thread, hit, site);
	if (!run)
		return hit->wants_return;
	copy_registers(run->machine.registers, from);
	run->machine.stack_pointer = hit->stack_pointer;
	run_sites(from, thread, run, hit->source == SOURCE_UPROBE);
	return end_run(run);
}

/* The halves of a function's cookie. Each word also holds the low half of the function's address,
 * which is enough to tell kernel code apart, so that a torn entry is seen. */
struct cached_cookie {
	u64 entry, exit;
};

MAP(cached_cookies, BPF_MAP_TYPE_ARRAY, u32, struct cached_cookie, CACHED_COOKIES, 0);

/* In a multi link the kernel finds a cookie by binary search, which costs more than the record. */
INLINE u64 entry_cookie(struct pt_regs *registers)
{
	u32 address = PT_REGS_IP(registers);
	u32 index = address / 16 % CACHED_COOKIES;
	struct cached_cookie *cached = bpf_map_lookup_elem(&cached_cookies, &index);
	if (!cached)
		return 0;
	u64 entry = cached->entry;
	u64 exit = cached->exit;
	u64 tag = (u64)address << 32;
	if (entry >> 32 == address && exit >> 32 == address)
		return (u32)entry | exit << 32;
	u64 cookie = bpf_get_attach_cookie(registers);
	cached->entry = tag | (u32)cookie;
	cached->exit = tag | cookie >> 32;
	return cookie;
}

/* What a session keeps from the entry of a call for its return. It has one word for that. */
struct session {
	u32 stack_pointer_low;
	u32 site_and_context;
};

/*
 * The stack pointer that a returning call had at its entry. From Linux 6.14 to 6.17 the registers of
 * a return do not have it. But this program runs on the same stack, a few hundred bytes further
 * down, so of all the addresses with the low half that was kept, the right one is the nearest.
 */
INLINE u64 entry_stack_pointer(struct thread *thread, const struct session *kept)
{
	OWN_STACK_POINTER(own);
	thread->scratch = own;
	u64 near = thread->scratch;
	return near + (i32)(kept->stack_pointer_low - (u32)near);
}

/* Both ends of a call. A non-zero result spares the call its return probe. */
SEC("kprobe.session")
int session(struct pt_regs *registers)
{
	stay_on_kernel_stack(registers);
	struct task_struct *task = current_task();
	struct thread *thread = thread_of(task);
	if (!thread)
		return 1;
	bool returning;
	struct session *kept;
	if (bpf_session_cookie___with_context) {
		returning = bpf_session_is_return___with_context(registers);
		kept = (void *)bpf_session_cookie___with_context(registers);
	} else {
		returning = bpf_session_is_return();
		kept = (void *)bpf_session_cookie();
	}
	if (!kept)
		return 1;
	count_calls_too_deep(task, thread);

	struct hit hit;
	if (returning) {
		u32 site = kept->site_and_context / CONTEXTS;
		hit = new_hit(thread, SOURCE_KERNEL, entry_stack_pointer(thread, kept), site);
		hit.context = kept->site_and_context % CONTEXTS;
		hit.open = true;
	} else {
		u64 cookie = entry_cookie(registers);
		hit = new_hit(thread, SOURCE_KERNEL, PT_REGS_SP(registers), cookie);
		hit.context = context_of(thread, hit.stack_pointer, false);
		if (!admit(thread, &hit))
			return 1;
		kept->stack_pointer_low = hit.stack_pointer;
		kept->site_and_context = (cookie >> 32) * CONTEXTS + hit.context;
	}
	u32 wants_return = fire(task, thread, &hit, registers);
	/* The verifier must see that the result is 0 or 1. */
	barrier_var(wants_return);
	return wants_return ? 0 : 1;
}

/* An entry, a return or a line. A return's cookie has only its high half. */
INLINE int on_kprobe(struct pt_regs *registers, bool may_be_breakpoint)
{
	struct task_struct *task = current_task();
	struct thread *thread = thread_of(task);
	if (!thread)
		return 0;
	count_calls_too_deep(task, thread);
	u64 cookie = bpf_get_attach_cookie(registers);
	u64 stack_pointer = PT_REGS_SP(registers);
	if (cookie >> 32)
		stack_pointer -= POPPED_BY_RETURN;
	struct hit hit = new_hit(thread, SOURCE_KERNEL, stack_pointer, cookie | cookie >> 32);
	hit.context = context_of(thread, hit.stack_pointer, may_be_breakpoint);
	if (admit(thread, &hit) && fire(task, thread, &hit, registers) && hit.context == CONTEXT_TASK)
		thread->entered = !config.tally;
	return 0;
}

SEC("kprobe")
int kprobe_single(struct pt_regs *registers)
{
	stay_on_kernel_stack(registers);
	if (config.counts_skips)
		count_kprobe_run(registers);
	return on_kprobe(registers, true);
}

SEC("kprobe.multi")
int kprobe_multi(struct pt_regs *registers)
{
	stay_on_kernel_stack(registers);
	return on_kprobe(registers, false);
}

/* Sleepable, so that it can read pages that the program has not touched yet. */
SEC("uprobe.s")
int user_probe(struct pt_regs *registers)
{
	stay_on_kernel_stack(registers);
	struct task_struct *task = current_task();
	struct thread *thread = thread_of(task);
	if (!thread)
		return 0;
	u32 site = bpf_get_attach_cookie(registers);
	struct hit hit = new_hit(thread, SOURCE_UPROBE, PT_REGS_SP(registers), site);
	hit.address = PT_REGS_IP(registers);
	/* The trial fails if this program is on a stack that other threads could share. */
	OWN_STACK_POINTER(own);
	if (thread->on_trial && context_of(thread, own, false) != CONTEXT_TASK)
		return 0;
	/* Code further up the stack shows that a dropped trigger was unwound. */
	if (config.triggered && hit.stack_pointer > thread->dropped_user_trigger)
		thread->dropped_user_trigger = 0;
	apply_gates(thread, &hit);
	thread->busy = true;
	fire(task, thread, &hit, registers);
	thread->busy = false;
	return 0;
}

/* A zero result would hide the event from other users of the tracepoint. */
SEC("tracepoint")
int trace_event(void *fields)
{
	stay_on_kernel_stack(fields);
	struct task_struct *task = current_task();
	struct thread *thread = thread_of(task);
	if (!thread)
		return 1;
	OWN_STACK_POINTER(stack_pointer);
	struct hit hit = new_hit(thread, SOURCE_KERNEL, stack_pointer, bpf_get_attach_cookie(fields));
	hit.context = context_of(thread, hit.stack_pointer, false);
	if (!admit(thread, &hit))
		return 1;
	struct slot *site = first_site(&hit);
	struct run *run = site ? begin_run(task, thread, &hit, site) : NULL;
	if (run) {
		run->machine.registers[REG_CONTEXT] = (u64)fields;
		run_sites(fields, thread, run, false);
		end_run(run);
	}
	return 1;
}

/* The arguments of the raw tracepoints sys_enter and sys_exit. */
struct syscall_event {
	u64 registers;
	u64 number_or_result;
};

/* Returns whether the return is wanted, and notes in the thread whether a site is to be retried. */
INLINE bool fire_syscall(struct task_struct *task, struct thread *thread, struct hit *hit,
			 struct syscall_event *event)
{
	struct slot *site = first_site(hit);
	struct run *run = site ? begin_run(task, thread, hit, site) : NULL;
	thread->syscall_retry = 0;
	if (!run)
		return hit->wants_return;
	const struct pt_regs *user = user_registers(task);
	u64 *registers = run->machine.registers;
	copy_registers(registers, user);
	registers[REG_RESULT] = event->number_or_result;
	__builtin_memcpy(&registers[REG_SYSCALL_ARGUMENTS], thread->syscall_arguments,
			 sizeof(thread->syscall_arguments));
	run->machine.stack_pointer = PT_REGS_SP(user);
	thread->busy = true;
	run_sites(event, thread, run, false);
	thread->busy = false;
	thread->syscall_retry = run->retry;
	return end_run(run);
}

SEC("raw_tp/sys_enter")
int sys_enter(struct syscall_event *event)
{
	stay_on_kernel_stack(event);
	u32 number = event->number_or_result;
	u64 *found = bpf_map_lookup_elem(&syscalls, &number);
	struct task_struct *task = current_task();
	if (!found || !*found || in_foreign_syscall(task))
		return 0;
	u64 cookie = *found;
	struct thread *thread = thread_of(task);
	if (!thread)
		return 0;
	struct hit hit = new_hit(thread, SOURCE_SYSCALL, SYSCALL_FRAME, cookie);
	if (!admit(thread, &hit))
		return 0;

	const struct pt_regs *user = user_registers(task);
	u64 *arguments = thread->syscall_arguments;
	arguments[0] = PT_REGS_PARM1_SYSCALL(user);
	arguments[1] = PT_REGS_PARM2_SYSCALL(user);
	arguments[2] = PT_REGS_PARM3_SYSCALL(user);
	arguments[3] = PT_REGS_PARM4_SYSCALL(user);
	arguments[4] = PT_REGS_PARM5_SYSCALL(user);
	arguments[5] = PT_REGS_PARM6_SYSCALL(user);
	if (fire_syscall(task, thread, &hit, event) || thread->syscall_retry)
		thread->syscall_return = cookie >> 32;
	return 0;
}

/* By now the kernel has brought in the pages that the entry could not read. */
SEC("raw_tp/sys_exit")
int sys_exit(struct syscall_event *event)
{
	stay_on_kernel_stack(event);
	struct task_struct *task = current_task();
	struct thread *thread = known_thread((u64)task);
	if (!thread || !thread->syscall_return)
		return 0;
	struct hit hit = new_hit(thread, SOURCE_SYSCALL, SYSCALL_FRAME, 0);
	hit.open = true;
	if (thread->syscall_retry) {
		hit.site = thread->syscall_retry;
		hit.amending = true;
		fire_syscall(task, thread, &hit, event);
		hit.amending = false;
	}
	hit.site = thread->syscall_return;
	fire_syscall(task, thread, &hit, event);
	thread->syscall_return = 0;
	return 0;
}

/* Outside sessions a return probe can be missed silently. This is where that shows. */
SEC("raw_tp/sys_exit")
int left_kernel(void *event)
{
	stay_on_kernel_stack(event);
	struct thread *thread = known_thread((u64)current_task());
	if (!thread || !thread->entered)
		return 0;
	thread->entered = !notify(MESSAGE_LEFT_KERNEL, thread->tid, thread->position, bpf_ktime_get_ns());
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
	stay_on_kernel_stack(event);
	if (config.adopt == ADOPT_ALL_OTHERS || !thread_of(current_task()))
		return 0;
	struct thread *child = add_thread(event->child);
	if (child)
		child->inherited_block = block_address_of(current_task());
	return 0;
}

SEC("raw_tp/sched_process_exec")
int task_execed(struct task_event *event)
{
	stay_on_kernel_stack(event);
	u64 task = event->task;
	struct thread *thread = known_thread(task);
	if (!thread) {
		if (config.adopt == ADOPT_AT_EXEC && visible_id(true) == config.pid)
			add_thread(task);
		return 0;
	}
	if (thread->introduced)
		notify(MESSAGE_EXECED, thread->tid, bpf_ktime_get_ns(), visible_id(false));
	thread->introduced = thread->block_open = false;
	thread->inherited_block = thread->position = thread->dropped_user_trigger = 0;
	thread->syscall_retry = thread->user_triggers = 0;
	return 0;
}

SEC("raw_tp/sched_process_exit")
int task_exiting(struct task_event *event)
{
	stay_on_kernel_stack(event);
	u64 task = event->task;
	struct thread *thread = known_thread(task);
	if (thread && thread->introduced && send_updates(thread))
		notify(MESSAGE_EXITING, thread->tid, bpf_ktime_get_ns(), 0);
	return 0;
}

/* An exiting task still closes its files, so it is followed until the kernel frees it. */
SEC("raw_tp/sched_process_free")
int task_freed(struct task_event *event)
{
	stay_on_kernel_stack(event);
	u64 task = event->task;
	struct thread *thread = known_thread(task);
	if (!thread)
		return 0;
	if (thread->introduced)
		notify(MESSAGE_GONE, thread->tid, 0, 0);
	if (config.tally)
		forget_open_calls(task);
	remove_thread(task);
	return 0;
}

/* callscope runs this itself, before and after the calls by which it tries its probes. Returns
 * whether the calling thread's state could be changed. */
SEC("raw_tp")
int set_on_trial(u64 *on_trial)
{
	stay_on_kernel_stack(on_trial);
	u64 task = (u64)current_task();
	if (!*on_trial) {
		remove_thread(task);
		return true;
	}
	struct thread *thread = known_thread(task);
	if (!thread)
		thread = add_thread(task);
	if (!thread)
		return false;
	thread->on_trial = SITE_TRIAL;
	return true;
}
