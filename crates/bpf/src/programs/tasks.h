/* Who the current task is, and whether it passes the filters of a trace of all tasks. */
#pragma once

#include "kernel.h"

#define NOT_VISIBLE (-1)

/* The id that the tracer's pid namespace has for the current task, or for its process. */
GLOBAL int visible_id(bool of_process)
{
	struct task_struct *task = current_task();
	if (!config.pid_namespace)
		return of_process ? task->tgid : task->pid;

	struct pid *pid = of_process ? task->group_leader->thread_pid : task->thread_pid;
	u32 levels = pid->level;
	u64 first = (u64)&pid->numbers[0];
	for (u32 level = 1; level <= MAX_PID_NAMESPACE_LEVEL && level <= levels; level++) {
		struct upid *id = (void *)(first + level * sizeof(struct upid));
		struct pid_namespace *namespace;
		u32 inode;
		int number;
		bpf_probe_read_kernel(&namespace, sizeof(namespace), &id->ns);
		bpf_probe_read_kernel(&inode, sizeof(inode), &namespace->ns.inum);
		if (inode != config.pid_namespace)
			continue;
		if (bpf_probe_read_kernel(&number, sizeof(number), &id->nr))
			return NOT_VISIBLE;
		return number;
	}
	return NOT_VISIBLE;
}

/* The real user id, as the initial user namespace has it. */
INLINE u32 current_uid(void)
{
	return current_task()->cred->uid.val;
}

/* For each byte: the bits of the states of the name's pattern to which that byte leads. */
MAP(name_steps, BPF_MAP_TYPE_ARRAY, u32, u32, 256, 0);

/* Runs the pattern as an automaton whose states are bits. See `NamePattern` in filter.rs. */
GLOBAL int name_matches(void)
{
	const u64 *words = (const u64 *)current_task()->comm;
	u64 copy[2] = { words[0], words[1] };
	const u8 *name = (const u8 *)copy;
	u32 states = 1;
	for (u32 index = 0; index < sizeof(copy) && name[index]; index++) {
		u32 byte = name[index];
		const u32 *steps = bpf_map_lookup_elem(&name_steps, &byte);
		if (!steps)
			return false;
		states = (states << 1 & *steps) | (states & config.name_loops);
	}
	return (states & config.name_end) != 0;
}

#define MAX_CGROUP_LEVEL 64

/* Whether the task is in the chosen cgroup, or in one beneath it. */
GLOBAL int is_in_cgroup(void)
{
	for (int level = 0; level < MAX_CGROUP_LEVEL; level++) {
		u64 ancestor = bpf_get_current_ancestor_cgroup_id(level);
		if (!ancestor)
			return false;
		if (ancestor == config.cgroup)
			return true;
	}
	return false;
}

GLOBAL int passes_filters(void)
{
	if (config.uid != ANY_UID && current_uid() != config.uid)
		return false;
	if (config.cgroup && !is_in_cgroup())
		return false;
	return !config.name_end || name_matches();
}
