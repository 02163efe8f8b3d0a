    ; BODY
    push rax
    push rdx
    push rdi
    ; is GS still ours?
    cmp dword ptr gs:[0], 0x6c6c6163             ; magic
    jne .5
    ; open a trigger
    lea rax, [rsp+0x20]
    call open_gate
    ; await a return at this stack pointer, or at any if the entry is taken
    lea rax, [rsp+0x20]
    mov edx, eax
    shr edx, 4
    and edx, 0x1ff
    cmp qword ptr gs:[rdx*8+0xb00], 0            ; awaited
    je .0
    cmp gs:[rdx*8+0xb00], rax                    ; awaited
    je .0
    or rax, 0xffffffffffffffff
.0:
    mov gs:[rdx*8+0xb00], rax                    ; awaited
    ; keep the arguments for the return
    lea rax, [rsp+0x20]
    mov edx, eax
    shr edx, 4
    and edx, 0xff
    shl edx, 6
    mov gs:[rdx+0x3340], rax                     ; kept
    mov rax, [rsp]
    mov gs:[rdx+0x3348], rax                     ; kept
    mov gs:[rdx+0x3350], rsi                     ; kept
    mov rax, [rsp+8]
    mov gs:[rdx+0x3358], rax                     ; kept
    mov gs:[rdx+0x3360], rcx                     ; kept
    mov gs:[rdx+0x3368], r8                      ; kept
    mov gs:[rdx+0x3370], r9                      ; kept
    ; is there room?
    mov rdi, gs:[0x10]                           ; cursor
    cmp rdi, gs:[0x20]                           ; limit
    jae .4
.1:
    ; rdi becomes the record's offset in the ring
    and edi, 0x1ffff8
    prefetchw gs:[rdi+0x10400]                   ; ring
    ; the time
    rdtsc
    mov gs:[rdi+0x10008], eax                    ; ring
    mov gs:[rdi+0x1000c], edx                    ; ring
    ; the site and the stack pointer
    mov eax, [rsp+0x20]
    mov gs:[rdi+0x10000], eax                    ; ring
    lea rax, [rsp+0x20]
    mov gs:[rdi+0x10010], rax                    ; ring
    ; the record's length
    mov dword ptr gs:[rdi+0x10004], 3            ; ring
    mov edi, 0x18
    ; commit
    add rdi, gs:[0x10]                           ; cursor
    mov gs:[0x10], rdi                           ; cursor
    mov gs:[0x80], rdi                           ; committed
.2:
.3:
    ; back to the thunk, dropping what the probe pushed
    pop rdi
    pop rdx
    pop rax
    ret 8
.4:
    ; rare: the limit has been reached
    call make_room
    mov rdi, gs:[0x10]                           ; cursor
    je .1
    jmp .2
.5:
    ; rare: the program has taken GS
    mov rax, 0x777700000000
    lock inc qword ptr [rax+0x88]
    jmp .3
