/*
 * Makes the name of a file as the kernel's d_path does, which few kinds of program may call.
 * The name grows backwards from the end of a buffer, a part at a time.
 */
#pragma once

#include "kernel.h"

#define PATH_MAX 4096
#define NAME_MAX 255
#define PIPEFS_MAGIC 0x50495045
#define SOCKFS_MAGIC 0x534f434b
#define ANON_INODE_FS_MAGIC 0x09041934

#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)

struct qstr {
	u32 len;
	const unsigned char *name;
};

struct dentry_operations {
	void *d_dname;
};

struct super_block {
	unsigned long s_magic;
};

struct inode {
	unsigned long i_ino;
};

struct dentry {
	struct dentry *d_parent;
	struct qstr d_name;
	struct inode *d_inode;
	const struct dentry_operations *d_op;
	struct super_block *d_sb;
};

struct vfsmount {
	struct dentry *mnt_root;
};

struct mount {
	struct mount *mnt_parent;
	struct dentry *mnt_mountpoint;
	struct vfsmount mnt;
};

struct path {
	struct vfsmount *mnt;
	struct dentry *dentry;
};

struct fs_struct {
	struct path root;
};

#pragma clang attribute pop

struct walk {
	/* The next part. The mount is a struct vfsmount, or 0 to stay in one file system. */
	u64 dentry, mount;
	/* The current task's root, at which the name starts. */
	u64 root_dentry, root_mount;
	/* The index in `text` of the name so far. */
	u32 start;
	u32 steps;
	/* The excess shows the verifier that a part fits anywhere. */
	u8 text[PATH_MAX + NAME_MAX + 1];
};

enum progress { PROGRESS_MORE, PROGRESS_DONE, PROGRESS_FAILED };

/* `address` is that of a struct path, or else of a dentry. */
GLOBAL int begin_walk(struct walk *walk, u64 address, bool has_mount)
{
	if (!walk)
		return 0;
	walk->dentry = has_mount ? word_at(address + OFFSET(path, dentry)) : address;
	walk->mount = has_mount ? word_at(address + OFFSET(path, mnt)) : 0;
	u64 root = word_at(bpf_get_current_task() + OFFSET(task_struct, fs)) + OFFSET(fs_struct, root);
	walk->root_dentry = word_at(root + OFFSET(path, dentry));
	walk->root_mount = word_at(root + OFFSET(path, mnt));
	walk->start = PATH_MAX - 1;
	walk->text[PATH_MAX - 1] = 0;
	walk->steps = 0;
	return 0;
}

/* Returns false if the bytes cannot be read, or do not fit. */
INLINE bool prepend(struct walk *walk, const void *bytes, u64 length)
{
	barrier_var(length);
	if (length > NAME_MAX || length > walk->start)
		return false;
	walk->start -= length;
	return !bpf_probe_read_kernel(&walk->text[walk->start % PATH_MAX], length, bytes);
}

#define PREPEND(walk, literal) prepend(walk, literal, sizeof(literal) - 1)

INLINE bool prepend_name(struct walk *walk)
{
	u32 length = word_at(walk->dentry + OFFSET(dentry, d_name.len));
	return prepend(walk, (void *)word_at(walk->dentry + OFFSET(dentry, d_name.name)), length);
}

/* Names what is in no folder, as /proc/PID/fd does: a pipe, a socket, an eventfd, a memfd. */
GLOBAL int name_unattached(struct walk *walk)
{
	if (!walk)
		return false;
	u64 magic = word_at(word_at(walk->dentry + OFFSET(dentry, d_sb)) + OFFSET(super_block, s_magic));
	if (magic == ANON_INODE_FS_MAGIC)
		return prepend_name(walk) && PREPEND(walk, "anon_inode:");
	if (magic != PIPEFS_MAGIC && magic != SOCKFS_MAGIC) {
		/* A namespace's file has a made-up name that only its own code knows. */
		u8 first = word_at(word_at(walk->dentry + OFFSET(dentry, d_name.name)));
		return first && first != '/' && prepend_name(walk) && PREPEND(walk, "/");
	}
	u64 number = word_at(word_at(walk->dentry + OFFSET(dentry, d_inode)) + OFFSET(inode, i_ino));
	walk->text[--walk->start % PATH_MAX] = ']';
	for (int digit = 0; digit < 20 && number; digit++, number /= 10)
		walk->text[--walk->start % PATH_MAX] = '0' + number % 10;
	return magic == PIPEFS_MAGIC ? PREPEND(walk, "pipe:[") : PREPEND(walk, "socket:[");
}

INLINE int finish_walk(struct walk *walk)
{
	if (walk->start == PATH_MAX - 1)
		PREPEND(walk, "/");
	return PROGRESS_DONE;
}

/* Adds one part, or crosses one mount point, and returns the progress. */
GLOBAL int walk_on(struct walk *walk)
{
	if (!walk || walk->steps++ > PATH_MAX)
		return PROGRESS_FAILED;
	u64 dentry = walk->dentry;
	u64 parent = word_at(dentry + OFFSET(dentry, d_parent));
	if (!parent)
		return PROGRESS_FAILED;
	if (dentry == walk->root_dentry && walk->mount == walk->root_mount)
		return finish_walk(walk);

	if (walk->mount && dentry == word_at(walk->mount + OFFSET(vfsmount, mnt_root))) {
		u64 mount = walk->mount - OFFSET(mount, mnt);
		u64 outer = word_at(mount + OFFSET(mount, mnt_parent));
		if (outer == mount)
			return finish_walk(walk);
		walk->dentry = word_at(mount + OFFSET(mount, mnt_mountpoint));
		walk->mount = outer + OFFSET(mount, mnt);
		return PROGRESS_MORE;
	}
	if (parent == dentry) {
		u64 operations = word_at(dentry + OFFSET(dentry, d_op));
		if (walk->steps == 1 && word_at(operations + OFFSET(dentry_operations, d_dname)))
			return name_unattached(walk) ? PROGRESS_DONE : PROGRESS_FAILED;
		/* A file that was moved out of its bind mount has no path. */
		return walk->mount ? PROGRESS_FAILED : finish_walk(walk);
	}
	if (!prepend_name(walk) || !PREPEND(walk, "/"))
		return PROGRESS_FAILED;
	walk->dentry = parent;
	return PROGRESS_MORE;
}
