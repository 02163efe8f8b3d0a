	.intel_syntax noprefix
	.text

	.globl t_if_zero
	.type t_if_zero, @function
t_if_zero:			# leaves by jrcxz, as its first instruction
	jrcxz t_zero
	lea rax, [rcx + 100]
	ret
	.size t_if_zero, . - t_if_zero

	.p2align 4
	.type t_zero, @function
t_zero:
	mov eax, 7
	ret
	.size t_zero, . - t_zero

	.p2align 4
	.globl t_sum
	.type t_sum, @function
t_sum:				# loops back to its first instruction, which is no call
	add rdi, rcx
	nop
	nop
	loop t_sum
	mov rax, rdi
	ret
	.size t_sum, . - t_sum

	.section .note.GNU-stack, "", @progbits
