    ; BODY
    push rax
    push rdx
    push rdi
    ; is GS still ours?
    cmp dword ptr gs:[0], 0x6c6c6163             ; magic
    jne .4
    ; clear the entry if it awaits this return
    lea rax, [rsp+0x28]
    mov edx, eax
    shr edx, 4
    and edx, 0x1ff
    sub rax, gs:[rdx*8+0xb00]                    ; awaited
    cmovne rax, gs:[rdx*8+0xb00]                 ; awaited
    mov gs:[rdx*8+0xb00], rax                    ; awaited
    ; is there room?
    mov rdi, gs:[0x10]                           ; cursor
    cmp rdi, gs:[0x20]                           ; limit
    jae .3
.0:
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
    lea rax, [rsp+0x28]
    mov gs:[rdi+0x10010], rax                    ; ring
    ; a read: a word
    mov rax, [rsp+0x10]
    mov gs:[rdi+0x10018], rax                    ; ring
    ; a read: a vector or x87 register
    movq gs:[rdi+0x10020], xmm0                  ; ring
    ; the record's length
    mov dword ptr gs:[rdi+0x10004], 5            ; ring
    mov edi, 0x28
    ; commit
    add rdi, gs:[0x10]                           ; cursor
    mov gs:[0x10], rdi                           ; cursor
    mov gs:[0x80], rdi                           ; committed
.1:
.2:
    ; back to the thunk, dropping what the probe pushed
    pop rdi
    pop rdx
    pop rax
    ret 8
.3:
    ; rare: the limit has been reached
    call make_room
    mov rdi, gs:[0x10]                           ; cursor
    je .0
    jmp .1
.4:
    ; rare: the program has taken GS
    mov rax, 0x777700000000
    lock inc qword ptr [rax+0x88]
    jmp .2
