    ; BODY
    push rax
    push rdx
    push rdi
    ; is GS still ours?
    cmp dword ptr gs:[0], 0x6c6c6163             ; magic
    jne .4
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
    mov rax, [rsp]
    mov gs:[rdi+0x10018], rax                    ; ring
    ; a read: a status and a word
    mov rax, [rsp+0x28]
    mov qword ptr gs:[rdi+0x10020], 0            ; ring
    mov gs:[rdi+0x10028], rax                    ; ring
    ; the record's length
    mov dword ptr gs:[rdi+0x10004], 6            ; ring
    mov edi, 0x30
    ; rdx becomes the offset of the chunk's notes
    mov rdx, gs:[0x10]                           ; cursor
    and edx, 0x1f8000
    shr edx, 0xb
    ; note its highest stack pointer
    lea rax, [rsp+0x28]
    cmp rax, gs:[rdx+0x219000]                   ; ring
    cmovb rax, gs:[rdx+0x219000]                 ; ring
    mov gs:[rdx+0x219000], rax                   ; ring
    ; commit
    add rdi, gs:[0x10]                           ; cursor
    mov gs:[0x10], rdi                           ; cursor
    mov gs:[0x80], rdi                           ; committed
    ; note where its records end
    mov gs:[rdx+0x219008], rdi                   ; ring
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
