// Package cookie reads and writes the cookie of the browser source.
package cookie

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"hash"
	"net/http"
	"strings"
	"sync"
	"time"
)

// A cookie's value is a stored format, which docs/formats.md describes. After cookieVersion come five
// fields in unpadded base64url. Each is a multiple of three bytes, so that it has characters of its own.
const (
	cookieVersion = "1."

	idEnd     = len(cookieVersion) + 16
	memberEnd = idEnd + 12
	timeEnd   = memberEnd + 8
	issuerEnd = timeEnd + 4
	cookieEnd = issuerEnd + 20

	// renewals is how often in its idle time a cookie is set again.
	renewals = 8
)

var (
	encode = base64.RawURLEncoding.EncodeToString
	// issuer tells this process's cookies from those of other Caddys.
	issuer, processStart = randomText(3), time.Now()
)

func randomText(size int) string {
	raw := make([]byte, size)
	_, _ = rand.Read(raw)
	return encode(raw)
}

// Browser reads and writes the cookie of the browser source.
type Browser struct {
	name    string
	idle    time.Duration
	signers sync.Pool
}

type signer struct {
	mac    hash.Hash
	buffer []byte
}

// NewBrowser takes the cookie's name, the secret that signs it, and the ring's idle time.
func NewBrowser(name, secret string, idle time.Duration) *Browser {
	newSigner := func() any { return &signer{mac: hmac.New(sha256.New, []byte(secret))} }
	return &Browser{name: name, idle: idle, signers: sync.Pool{New: newSigner}}
}

// sign keeps the kinds of text that it signs apart by a purpose.
func (b *Browser) sign(purpose, text string) (sum [sha256.Size]byte) {
	s := b.signers.Get().(*signer)
	defer b.signers.Put(s)
	s.buffer = append(append(s.buffer[:0], purpose...), text...)
	s.mac.Reset()
	s.mac.Write(s.buffer)
	s.buffer = s.mac.Sum(s.buffer[:0])
	return [sha256.Size]byte(s.buffer)
}

// BackendField is how a cookie names a backend.
func (b *Browser) BackendField(name string) string {
	sum := b.sign("member\x00", name)
	return encode(sum[:9])
}

func (b *Browser) appendSignature(to []byte, fields string) []byte {
	sum := b.sign("cookie\x00", fields)
	return base64.RawURLEncoding.AppendEncode(to, sum[:15])
}

// CaddysValue is the cookie that Caddy's own cookie policy gives the users of an upstream.
func (b *Browser) CaddysValue(dial string) string {
	sum := b.sign("", dial)
	return hex.EncodeToString(sum[:])
}

// Cookie is what a browser has sent. The zero value is a newcomer's.
type Cookie struct {
	// ID is the key.
	ID string
	// Backend is empty for a newcomer.
	Backend string
	// Date is zero for a cookie of Caddy's own policy.
	Date time.Time
	// Foreign is set if another process has made it.
	Foreign bool
}

// Read returns the first valid cookie. Of one that Caddy's own policy may have set, only the pool can tell whether it is.
func (b *Browser) Read(header http.Header, now time.Time) (found Cookie) {
	for _, line := range header["Cookie"] {
		for pair := range strings.SplitSeq(line, ";") {
			name, value, _ := strings.Cut(pair, "=")
			if strings.TrimSpace(name) != b.name {
				continue
			}
			value = strings.Trim(value, `" `)
			if c, valid := b.Parse(value, now); valid {
				return c
			}
			if len(value) == hex.EncodedLen(sha256.Size) && found.ID == "" {
				found = Cookie{ID: randomText(12), Backend: value}
			}
		}
	}
	return found
}

// Parse reads one value.
func (b *Browser) Parse(value string, now time.Time) (c Cookie, valid bool) {
	if len(value) != cookieEnd || !strings.HasPrefix(value, cookieVersion) ||
		!hmac.Equal(b.appendSignature(make([]byte, 0, cookieEnd-issuerEnd), value[:issuerEnd]), []byte(value[issuerEnd:])) {
		return c, false
	}
	var milliseconds [8]byte
	_, err := base64.RawURLEncoding.Decode(milliseconds[2:], []byte(value[memberEnd:timeEnd]))
	c = Cookie{value[len(cookieVersion):idEnd], value[idEnd:memberEnd], time.UnixMilli(int64(binary.BigEndian.Uint64(milliseconds[:]))), value[timeEnd:issuerEnd] != issuer}
	// Without a secret anybody can sign, and the id is written back.
	var id [12]byte
	n, badID := base64.RawURLEncoding.Decode(id[:], []byte(c.ID))
	return c, err == nil && badID == nil && n == len(id) && now.Sub(c.Date) <= b.idle
}

// Newcomer returns the cookie of a browser that has none.
func Newcomer() Cookie { return Cookie{ID: randomText(12)} }

func (b *Browser) value(id, member string, now time.Time) string {
	fields := cookieVersion + id + b.BackendField(member) + encode(binary.BigEndian.AppendUint64(nil, uint64(now.UnixMilli()))[2:]) + issuer
	return string(b.appendSignature([]byte(fields), fields))
}

// Set replaces the cookie that an earlier attempt or ring has put in the answer.
func (b *Browser) Set(answer http.Header, id, member string, secure bool, now time.Time) {
	cookie := http.Cookie{Name: b.name, Value: b.value(id, member, now), Path: "/", MaxAge: int((b.idle + time.Second - 1) / time.Second), HttpOnly: true}
	if secure {
		cookie.Secure, cookie.SameSite = true, http.SameSiteNoneMode
	}
	var lines []string
	for _, line := range answer["Set-Cookie"] {
		if !strings.HasPrefix(line, b.name+"=") {
			lines = append(lines, line)
		}
	}
	answer["Set-Cookie"] = append(lines, cookie.String())
}

// Due reports whether the cookie is to be set again.
func (b *Browser) Due(c Cookie, now time.Time) bool { return now.Sub(c.Date) >= b.idle/renewals }

// ShowsFleet reports whether another Caddy has made the cookie while this one was running.
func (c Cookie) ShowsFleet() bool { return c.Foreign && c.Date.After(processStart) }
