package filestore

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/caddyconsistentring/caddy-consistent-ring/internal/fleet"
	"github.com/caddyconsistentring/caddy-consistent-ring/internal/pin"
)

// A pin file is a line with its version, and then frames. A frame is the length and the
// CRC-32 of its content, each in four bytes, little endian, and the content: one line of JSON,
// followed by records of recordSize bytes. Later frames overrule earlier ones.
const (
	fileMagic   = "consistent_ring pins "
	fileVersion = 1

	// A record is a digest, then in little endian the member's index in four bytes and the last use in eight, then its storedFlags in one.
	recordSize      = len(pin.Digest{}) + 4 + 8 + 1
	recordsPerFrame = 1 << 15
	maxFrame        = 64 << 20

	storedFlags = pin.Returning | pin.Learned | pin.Retired
)

type frameHead struct {
	// Members has "" for pins that have ended.
	Members []string `json:"members,omitempty"`
	// Drains replaces all earlier drains, unless it is nil.
	Drains map[string]fleet.Drain `json:"drains,omitzero"`
	// Owners is set in the first frame of a group's file.
	Owners *Owners `json:"owners,omitempty"`
	// Until has the end of each record's own life in Unix seconds, or 0. It is left out if no record has one.
	Until []int64 `json:"until,omitempty"`
}

var (
	errDamaged      = errors.New("it is cut or garbled")
	errLaterVersion = errors.New("a later release wrote it; run that release, or remove the file to start afresh")
)

func writeFrame(w io.Writer, drains map[string]fleet.Drain, records []pin.Record) error {
	return writeFrameWith(w, frameHead{Drains: drains}, records)
}

func writeFrameWith(w io.Writer, head frameHead, records []pin.Record) error {
	indexes := map[pin.Member]uint32{}
	body := make([]byte, 0, len(records)*recordSize)
	if slices.ContainsFunc(records, func(r pin.Record) bool { return r.Until != 0 }) {
		for _, r := range records {
			head.Until = append(head.Until, r.Until/1000)
		}
	}
	for _, r := range records {
		index, listed := indexes[r.Member]
		if !listed {
			index = uint32(len(head.Members))
			indexes[r.Member] = index
			head.Members = append(head.Members, r.Member.String())
		}
		body = append(body, r.Digest[:]...)
		body = binary.LittleEndian.AppendUint32(body, index)
		body = binary.LittleEndian.AppendUint64(body, uint64(r.Used))
		body = append(body, byte(r.Flags&storedFlags))
	}
	content, err := json.Marshal(head)
	if err != nil {
		return err
	}
	content = append(append(content, '\n'), body...)
	frame := binary.LittleEndian.AppendUint32(nil, uint32(len(content)))
	frame = binary.LittleEndian.AppendUint32(frame, crc32.ChecksumIEEE(content))
	_, err = w.Write(append(frame, content...))
	return err
}

// reading is how far a file has been read, and the last drains up to there.
type reading struct {
	offset int64
	drains map[string]fleet.Drain
	owners *Owners
	// firstOnly has it stop after one frame.
	firstOnly bool
}

// readOwners returns none for a file whose start cannot be read. Whoever reads the rest reports that.
func readOwners(path string) Owners {
	file, err := os.Open(path)
	if err != nil {
		return Owners{}
	}
	defer func() { _ = file.Close() }()
	start := reading{firstOnly: true}
	if start.resume(file, func(pin.Record) {}) != nil || start.owners == nil || slices.Contains(start.owners.Rings, nil) {
		return Owners{}
	}
	return *start.owners
}

// resume visits every further record up to the first damage. rest is the file from the offset on.
func (at *reading) resume(rest io.Reader, visit func(pin.Record)) error {
	r := bufio.NewReader(rest)
	if at.offset == 0 {
		line, _ := r.ReadSlice('\n')
		number, ours := strings.CutPrefix(string(line), fileMagic)
		version, _ := strconv.Atoi(strings.TrimSpace(number))
		switch {
		case ours && version > fileVersion:
			return fmt.Errorf("it has format %d: %w", version, errLaterVersion)
		case !ours || version != fileVersion:
			return errDamaged
		}
		at.offset = int64(len(line))
	}
	var content bytes.Buffer
	for {
		var prefix [8]byte
		_, err := io.ReadFull(r, prefix[:])
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil || binary.LittleEndian.Uint32(prefix[:]) > maxFrame {
			return errDamaged
		}
		content.Reset()
		size, err := io.CopyN(&content, r, int64(binary.LittleEndian.Uint32(prefix[:])))
		if err != nil || crc32.ChecksumIEEE(content.Bytes()) != binary.LittleEndian.Uint32(prefix[4:]) {
			return errDamaged
		}
		head, err := readFrame(content.Bytes(), visit)
		if err != nil {
			return err
		}
		at.offset += int64(len(prefix)) + size
		if head.Drains != nil {
			at.drains = head.Drains
		}
		if head.Owners != nil {
			at.owners = head.Owners
		}
		if at.firstOnly {
			return nil
		}
	}
}

func readFrame(content []byte, visit func(pin.Record)) (head frameHead, err error) {
	line, body, _ := bytes.Cut(content, []byte{'\n'})
	if json.Unmarshal(line, &head) != nil || len(body)%recordSize != 0 {
		return head, errDamaged
	}
	members := make([]pin.Member, len(head.Members))
	for i, name := range head.Members {
		members[i] = pin.Named(name)
	}
	until := head.Until
	for raw := range slices.Chunk(body, recordSize) {
		fields := raw[len(pin.Digest{}):]
		index := binary.LittleEndian.Uint32(fields)
		if index >= uint32(len(members)) {
			return head, errDamaged
		}
		r := pin.Record{Digest: pin.Digest(raw), Member: members[index]}
		r.Used = int64(binary.LittleEndian.Uint64(fields[4:]))
		r.Flags = pin.Flags(fields[12]) & storedFlags
		if len(until) > 0 {
			r.Until = until[0] * 1000
			until = until[1:]
		}
		visit(r)
	}
	return head, nil
}
