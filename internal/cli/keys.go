package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const maxKeyLine = 1 << 20

func openKeys(name string) (io.ReadCloser, error) {
	if name == "-" {
		return os.Stdin, nil
	}
	file, err := os.Open(name)
	if err != nil {
		return nil, fmt.Errorf("--keys: %w", err)
	}
	return file, nil
}

// readKeys visits each line that is not blank, without the space around it.
func readKeys(file io.Reader, visit func(key string)) error {
	lines := bufio.NewScanner(transform.NewReader(file, unicode.BOMOverride(transform.Nop)))
	lines.Buffer(nil, maxKeyLine)
	number, keys := 1, 0
	for ; lines.Scan(); number++ {
		switch key := strings.Trim(lines.Text(), " \t\r"); {
		case strings.ContainsAny(key, "\x00\r"):
			return fmt.Errorf("line %d holds a NUL or a lone carriage return; save the file as UTF-8 text with one key a line", number)
		case key != "":
			keys++
			visit(key)
		}
	}
	switch err := lines.Err(); {
	case errors.Is(err, bufio.ErrTooLong):
		return fmt.Errorf("line %d is past the limit of 1 MiB; give one key a line", number)
	case err == nil && keys == 0:
		return errors.New("there is no key in it; give one a line")
	default:
		return err
	}
}
