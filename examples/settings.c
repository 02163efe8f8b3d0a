/* Reads `port=NUMBER` from a file, or from a fallback. It fails if the number is not one. */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int parse_number(const char *text) {
    char *end;
    long number = strtol(text, &end, 10);
    if (end == text) return -EINVAL;
    return number;
}

int load(const char *path) {
    char line[64] = "";
    FILE *file = fopen(path, "r");
    if (!file) return -ENOENT;
    fscanf(file, "%63s", line);
    fclose(file);
    return strncmp(line, "port=", 5) == 0 ? parse_number(line + 5) : -EPROTO;
}

int find_port(const char *path) {
    int port = load("/etc/no-such-settings");
    return port >= 0 ? port : load(path);
}

void serve(int port) { printf("serving on %d\n", port); }

int main(int argc, char **argv) {
    int port = find_port(argv[1]);
    if (port < 0) return 1;
    serve(port);
}
