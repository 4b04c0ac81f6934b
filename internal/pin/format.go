package pin

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"strconv"
	"strings"
)

// A pin file is a line with its version, and then frames. A frame is the length and the
// CRC-32 of its content, each in four bytes, little endian, and the content: one line of JSON,
// followed by records of recordSize bytes. Later frames overrule earlier ones.
const (
	fileMagic   = "consistent_ring pins "
	fileVersion = 1

	// A record is a digest, then in little endian the member's index in four bytes and the last use in eight, then 1 if the key came back.
	recordSize      = len(Digest{}) + 4 + 8 + 1
	recordsPerFrame = 1 << 15
	maxFrame        = 64 << 20
)

type frameHead struct {
	// Members has "" for pins that have ended.
	Members []string `json:"members,omitempty"`
	// Drains replaces all earlier drains, unless it is nil.
	Drains map[string]Drain `json:"drains,omitzero"`
}

var (
	errDamaged      = errors.New("it is cut or garbled")
	errLaterVersion = errors.New("a later release wrote it; run that release, or remove the file to start afresh")
)

func writeFrame(w io.Writer, drains map[string]Drain, records []record) error {
	head, indexes, body := frameHead{Drains: drains}, map[Member]uint32{}, make([]byte, 0, len(records)*recordSize)
	for _, r := range records {
		index, listed := indexes[r.member]
		if !listed {
			index = uint32(len(head.Members))
			indexes[r.member], head.Members = index, append(head.Members, r.member.String())
		}
		body = binary.LittleEndian.AppendUint32(append(body, r.digest[:]...), index)
		if body = append(binary.LittleEndian.AppendUint64(body, uint64(r.used)), 0); r.returning {
			body[len(body)-1] = 1
		}
	}
	content, err := json.Marshal(head)
	if err != nil {
		return err
	}
	content = append(append(content, '\n'), body...)
	frame := binary.LittleEndian.AppendUint32(nil, uint32(len(content)))
	_, err = w.Write(append(binary.LittleEndian.AppendUint32(frame, crc32.ChecksumIEEE(content)), content...))
	return err
}

// readFile visits every record up to the first damage, and returns the last drains before it.
func readFile(file io.Reader, visit func(record)) (drains map[string]Drain, err error) {
	r := bufio.NewReader(file)
	line, _ := r.ReadSlice('\n')
	number, ours := strings.CutPrefix(string(line), fileMagic)
	switch version, _ := strconv.Atoi(strings.TrimSpace(number)); {
	case ours && version > fileVersion:
		return nil, fmt.Errorf("it has format %d: %w", version, errLaterVersion)
	case !ours || version != fileVersion:
		return nil, errDamaged
	}
	for {
		var prefix [8]byte
		if _, err := io.ReadFull(r, prefix[:]); errors.Is(err, io.EOF) {
			return drains, nil
		} else if err != nil || binary.LittleEndian.Uint32(prefix[:]) > maxFrame {
			return drains, errDamaged
		}
		content := make([]byte, binary.LittleEndian.Uint32(prefix[:]))
		if _, err := io.ReadFull(r, content); err != nil || crc32.ChecksumIEEE(content) != binary.LittleEndian.Uint32(prefix[4:]) {
			return drains, errDamaged
		}
		head, err := readFrame(content, visit)
		if err != nil {
			return drains, err
		}
		if head.Drains != nil {
			drains = head.Drains
		}
	}
}

func readFrame(content []byte, visit func(record)) (head frameHead, err error) {
	line, body, _ := bytes.Cut(content, []byte{'\n'})
	if json.Unmarshal(line, &head) != nil || len(body)%recordSize != 0 {
		return head, errDamaged
	}
	members := make([]Member, len(head.Members))
	for i, name := range head.Members {
		members[i] = Named(name)
	}
	for raw := range slices.Chunk(body, recordSize) {
		fields := raw[len(Digest{}):]
		index := binary.LittleEndian.Uint32(fields)
		if index >= uint32(len(members)) {
			return head, errDamaged
		}
		visit(record{digest: Digest(raw), member: members[index], used: int64(binary.LittleEndian.Uint64(fields[4:])), returning: fields[12] == 1})
	}
	return head, nil
}
