    ; BODY
    push rax
    push rdx
    push rdi
    ; is GS still ours?
    cmp dword ptr gs:[0], 0x6c6c6163             ; magic
    jne .8
    ; begin to fetch what will be copied
    mov rax, [rsp]
    prefetcht0 [rax]
    ; claim the block, and save more registers there
    mov eax, 1
    xchg gs:[0x38], rax                          ; claimed
    test rax, rax
    jne .7
    mov gs:[0x910], rcx                          ; saved
    mov gs:[0x920], rsi                          ; saved
    mov gs:[0x930], rbp                          ; saved
    mov gs:[0x940], r8                           ; saved
    mov gs:[0x948], r9                           ; saved
    mov gs:[0x950], r10                          ; saved
    mov gs:[0x958], r11                          ; saved
    ; is there room?
    mov rdi, gs:[0x10]                           ; cursor
    cmp rdi, gs:[0x20]                           ; limit
    jae .6
.0:
    ; rdi becomes the record's offset in the ring
    and edi, 0x1ffff8
    prefetchw gs:[rdi+0x10400]                   ; ring
    ; the time
    rdtsc
    mov gs:[rdi+0x10008], eax                    ; ring
    mov gs:[rdi+0x1000c], edx                    ; ring
    call set_epoch
    ; the site and the stack pointer
    mov eax, [rsp+0x20]
    mov gs:[rdi+0x10000], eax                    ; ring
    lea rax, [rsp+0x28]
    mov gs:[rdi+0x10010], rax                    ; ring
    mov r9d, edi
    ; a read: an address, a count, a status and bytes
    mov rax, [rsp]
    mov gs:[rdi+0x10018], rax                    ; ring
    mov ecx, 0x40
    mov rsi, rax
    lea r10, [rdi+0x10028]
    mov r8, 0x8080808080808080
    call copy
    mov gs:[rdi+0x10020], eax                    ; ring
    mov gs:[rdi+0x10024], edx                    ; ring
    add eax, 7
    and eax, 0xfffffff8
    add edi, eax
    jmp .1
    mov qword ptr gs:[rdi+0x10018], 0            ; ring
    mov rax, 0x300000000
    mov gs:[rdi+0x10020], rax                    ; ring
.1:
    ; time the reads of some records: ecx is how many this one stands for
    mov ecx, 1
    cmp qword ptr gs:[0xf550], 0x100             ; readable
    jb .2
    test byte ptr gs:[r9+0x10009], 0x3f          ; ring
    jne .3
    mov ecx, 0x40
.2:
    lfence
    rdtsc
    sub eax, gs:[r9+0x10008]                     ; ring
    cmp eax, 0x20000
    jae .3
    imul rax, rcx
    add gs:[0xf558], rax                         ; readable
    add gs:[0xf550], rcx                         ; readable
.3:
    ; the record's length, which has varied
    sub edi, r9d
    add edi, 0x28
    mov eax, edi
    shr eax, 3
    mov gs:[r9+0x10004], eax                     ; ring
    ; commit
    add rdi, gs:[0x10]                           ; cursor
    mov gs:[0x10], rdi                           ; cursor
    mov gs:[0x80], rdi                           ; committed
.4:
    ; restore those registers, and release the block
    mov rcx, gs:[0x910]                          ; saved
    mov rsi, gs:[0x920]                          ; saved
    mov rbp, gs:[0x930]                          ; saved
    mov r8, gs:[0x940]                           ; saved
    mov r9, gs:[0x948]                           ; saved
    mov r10, gs:[0x950]                          ; saved
    mov r11, gs:[0x958]                          ; saved
    mov qword ptr gs:[0x38], 0                   ; claimed
.5:
    ; back to the thunk, dropping what the probe pushed
    pop rdi
    pop rdx
    pop rax
    ret 8
.6:
    ; rare: the limit has been reached
    call make_room
    mov rdi, gs:[0x10]                           ; cursor
    je .0
    jmp .4
.7:
    ; rare: another stub has the block
    lock inc qword ptr gs:[0x40]                 ; lost
    jmp .5
.8:
    ; rare: the program has taken GS
    mov rax, 0x777700000000
    lock inc qword ptr [rax+0x88]
    jmp .5
