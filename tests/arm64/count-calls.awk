# Makes each function in a file of arm64 assembly count its calls, for print-counts.c.
# The two registers that it uses are free at any call.
{ print }
$1 == ".type" && $3 == "%function" { name = substr($2, 1, length($2) - 1) }
$0 == name ":" {
    printf ".pushsection .rodata\n.Lname_%s: .string \"%s\"\n.popsection\n", name, name
    printf ".pushsection counts, \"aw\"\n.balign 8\n.Lcount_%s: .quad 0, .Lname_%s\n.popsection\n", name, name
    printf "adrp x16, .Lcount_%s\nldr x17, [x16, :lo12:.Lcount_%s]\n", name, name
    printf "add x17, x17, 1\nstr x17, [x16, :lo12:.Lcount_%s]\n", name
}
